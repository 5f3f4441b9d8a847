//! Reads nodes, in the flat layout of schema 1.0.1 and in the nested one that followed.

use super::call::{Call, Lists, RawLayout};
use super::nodes::Node;
use crate::json::token::unsigned;
use crate::json::{Cursor, Element, ParseError, Piece};
use crate::texts::LocalInterner;

#[derive(Default)]
pub(crate) struct Fields<'a> {
    id: Option<u64>,
    name: Option<&'a [u8]>,
    parent: Option<u64>,
    link: u64,
    sequence: Option<u64>,
    scope: u64,
    thread: u64,
    schema: Option<&'a [u8]>,
    inputs: Lists<'a>,
    outputs: Lists<'a>,
}

impl<'a> Element<'a> for Fields<'a> {
    const MARKER_KEY: &'static str = "\"inputs\"";

    fn parse(cursor: &mut Cursor<'a>) -> Result<Option<Self>, ParseError> {
        let mut fields = Self::default();
        cursor.object(|cursor, key| match (key, cursor.peek()?) {
            (b"inputs", b'{') => read_lists(cursor, &mut fields.inputs),
            (b"outputs", b'{') => read_lists(cursor, &mut fields.outputs),
            (b"attrs", b'[') => cursor.array(|cursor| {
                let (mut name, mut content): (&[u8], &[u8]) = (b"", b"");
                cursor.object(|cursor, key| {
                    let value = cursor.value()?;
                    match key {
                        b"name" => name = value,
                        b"value" => content = value,
                        _ => {}
                    }
                    Ok(())
                })?;
                fields.attribute(name, content);
                Ok(())
            }),
            _ => cursor.value().map(|value| fields.member(key, value)),
        })?;
        let is_whole =
            fields.id.and(fields.parent).and(fields.name).is_some() && !fields.inputs[0].is_empty();
        Ok(is_whole.then_some(fields))
    }
}

fn read_lists<'a>(cursor: &mut Cursor<'a>, lists: &mut Lists<'a>) -> Result<(), ParseError> {
    cursor.object(|cursor, key| {
        let value = cursor.value()?;
        let keys = [&b"values"[..], b"shapes", b"types", b"strides"];
        if let Some(at) = keys.iter().position(|known| *known == key) {
            lists[at] = value;
        }
        Ok(())
    })
}

impl<'a> Fields<'a> {
    fn member(&mut self, key: &[u8], value: &'a [u8]) {
        match key {
            b"id" => self.id = unsigned(value),
            b"name" => self.name = Some(value),
            b"parent" | b"ctrl_deps" => self.parent = unsigned(value),
            b"inputs" => self.inputs[0] = value,
            b"input_shapes" => self.inputs[1] = value,
            b"input_types" => self.inputs[2] = value,
            b"outputs" => self.outputs[0] = value,
            b"output_shapes" => self.outputs[1] = value,
            b"output_types" => self.outputs[2] = value,
            _ => self.attribute(key, value),
        }
    }

    fn attribute(&mut self, name: &[u8], value: &'a [u8]) {
        match name {
            b"rf_id" => self.link = unsigned(value).unwrap_or(0),
            b"seq_id" => self.sequence = unsigned(value),
            b"scope" => self.scope = unsigned(value).unwrap_or(0),
            b"tid" => self.thread = unsigned(value).unwrap_or(0),
            b"op_schema" => self.schema = Some(value),
            _ => {}
        }
    }
}

/// The nodes of one part of a file. Their name and layout numbers are local to the piece.
#[derive(Default)]
pub(crate) struct NodePiece<'a> {
    /// `None` marks where nodes are missing.
    pub(super) nodes: Vec<Option<Node>>,
    pub(super) names: LocalInterner<&'a [u8]>,
    pub(super) layouts: LocalInterner<RawLayout<'a>>,
}

impl<'a> Piece<'a> for NodePiece<'a> {
    type Element = Fields<'a>;

    fn push(&mut self, fields: Fields<'a>) {
        let call = Call::read(fields.inputs, fields.outputs, &mut self.layouts);
        let id = fields.id.unwrap_or(0);
        self.nodes.push(Some(Node {
            id,
            last: id,
            parent: fields.parent.unwrap_or(0),
            link: fields.link,
            sequence: fields.sequence,
            thread: fields.thread as u16,
            name: self.names.number(fields.name.unwrap_or_default()),
            schema: self.names.number(fields.schema.unwrap_or_default()),
            is_function: fields.scope == 0,
            call: Some(Box::new(call)),
            ..Node::default()
        }));
    }

    fn gap(&mut self) {
        self.nodes.push(None);
    }
}
