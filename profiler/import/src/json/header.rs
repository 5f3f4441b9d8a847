//! The members of a trace's outermost object, which come before or after its events.

use memchr::memmem;

use super::{Cursor, ParseError, token};

/// What kind of array a file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// `{"traceEvents": [...]}`
    Events,
    /// `[...]`, or events with nothing around them.
    BareEvents,
    /// `{"schema": ..., "nodes": [...]}`
    Nodes,
}

#[derive(Debug, Default)]
pub(crate) struct Header {
    pub is_kineto: bool,
    pub rank: Option<u32>,
    pub base_ns: i64,
    pub host: Option<String>,
    pub user: Option<String>,
    /// An execution trace has these two.
    pub schema: Option<String>,
    pub pid: Option<u64>,
    /// What the file is, if a key shows that it is not a trace that dltop reads.
    pub foreign: Option<&'static str>,
}

impl Header {
    /// Reads members from `at` on. Returns the form and the start of an array of events, or `None`
    /// at the object's end.
    pub fn read(
        &mut self,
        bytes: &[u8],
        mut at: usize,
    ) -> Result<Option<(Form, usize)>, ParseError> {
        loop {
            let mut cursor = Cursor::new(bytes, at);
            while cursor.eat(b',')? {}
            if cursor.eat(b'}')? {
                return Ok(None);
            }
            let key = cursor.key()?;
            match key {
                b"traceEvents" if cursor.eat(b'[')? => return Ok(Some((Form::Events, cursor.at))),
                b"nodes"
                    if (self.schema.is_some() || holds_ops(&bytes[cursor.at..]))
                        && cursor.eat(b'[')? =>
                {
                    return Ok(Some((Form::Nodes, cursor.at)));
                }
                b"ph" => return Ok(Some((Form::BareEvents, 0))),
                b"workload_graph" => self.foreign = Some("it is a workload graph of Chakra's"),
                b"$schema" => self.foreign = Some("it is JSON of another kind"),
                _ => {}
            }
            let start = cursor.at;
            let mut value = cursor.value();
            if value == Err(ParseError::Invalid)
                || value.is_ok() && !b",}\"".contains(&cursor.peek()?)
            {
                cursor = Cursor::lenient(bytes, start);
                value = cursor.value();
            }
            self.note(key, value?);
            at = cursor.at;
        }
    }

    fn note(&mut self, key: &[u8], value: &[u8]) {
        let text = || Some(token::text(value).chars().take(256).collect());
        match key {
            b"schemaVersion" | b"deviceProperties" => self.is_kineto = true,
            b"distributedInfo" => {
                let rank = token::member(value, "rank").and_then(token::unsigned);
                self.rank = rank.and_then(|rank| rank.try_into().ok());
            }
            b"baseTimeNanoseconds" => self.base_ns = token::signed(value).unwrap_or(0),
            b"host_name" => self.host = text(),
            b"username" => self.user = text(),
            b"schema" => self.schema = text(),
            b"pid" => self.pid = token::unsigned(value),
            _ => {}
        }
    }

    /// Searches for the events after a broken member.
    pub fn salvage(&mut self, bytes: &[u8]) -> Option<(Form, usize)> {
        let keys = ["\"traceEvents\"", "\"nodes\""].into_iter();
        keys.filter_map(|key| memmem::find(bytes, key.as_bytes()))
            .find_map(|at| self.read(bytes, at).ok()?)
    }
}

/// Whether `nodes` begin as an execution trace's do. With its keys sorted, the schema follows them.
fn holds_ops(nodes: &[u8]) -> bool {
    let start = &nodes[..nodes.len().min(4096)];
    ["\"rf_id\"", "\"inputs\""].iter().all(|key| memmem::find(start, key.as_bytes()).is_some())
}
