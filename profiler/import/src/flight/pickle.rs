//! Reads a pickle that holds only data. No opcode that names a class or calls anything is known here.

use serde_json::{Map, Value};

use crate::error::MAX_DEPTH;

/// A value may be used again and again, so a small pickle can stand for a huge tree. Real dumps
/// have about one value for each byte.
const MAX_VALUES_PER_BYTE: usize = 16;

const CUT: &str = "it is cut short";
const DAMAGED: &str = "it is damaged";

/// A container holds the positions of its items, with a dict's keys and values in turn.
enum Node {
    Plain(Value),
    List(Vec<usize>),
    Dict(Vec<usize>),
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    nodes: Vec<Node>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: foldhash::HashMap<usize, usize>,
}

/// Tuples become arrays, and keys become strings.
pub(super) fn read(bytes: &[u8]) -> Result<Value, &'static str> {
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    while machine.step()? {}
    let root = machine.stack.pop().ok_or(DAMAGED)?;
    machine.value(root, 0, &mut (bytes.len() * MAX_VALUES_PER_BYTE))
}

impl<'a> Machine<'a> {
    /// Returns `false` at the end. The opcodes are those of Python's `pickletools`.
    fn step(&mut self) -> Result<bool, &'static str> {
        let opcode = self.take(1)?[0];
        let node = match opcode {
            b'.' => return Ok(false),
            b'N' => Node::Plain(Value::Null),
            0x88 | 0x89 => Node::Plain((opcode == 0x88).into()),
            b'K' => Node::Plain(self.unsigned(1)?.into()),
            b'M' => Node::Plain(self.unsigned(2)?.into()),
            b'J' => Node::Plain((self.unsigned(4)? as i32).into()),
            0x8a => {
                let digits = self.counted(1)?;
                let sign = if digits.last().is_some_and(|it| it & 0x80 != 0) { -1 } else { 0 };
                let number =
                    digits.iter().rev().fold(sign, |high: i64, &low| high << 8 | i64::from(low));
                Node::Plain(number.into())
            }
            b'G' => Node::Plain(f64::from_bits((self.unsigned(8)? as u64).swap_bytes()).into()),
            b'X' | 0x8c => {
                let text = self.counted(if opcode == b'X' { 4 } else { 1 })?;
                Node::Plain(String::from_utf8_lossy(text).into())
            }
            b'}' => Node::Dict(Vec::new()),
            b']' | b')' => Node::List(Vec::new()),
            b't' => Node::List(self.since_mark()?),
            0x85..=0x87 => Node::List(self.last(usize::from(opcode - 0x84))?),
            _ => return self.rearrange(opcode).map(|()| true),
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Ok(true)
    }

    /// The opcodes that make no value.
    fn rearrange(&mut self, opcode: u8) -> Result<(), &'static str> {
        match opcode {
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len(),
                    _ => self.unsigned(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last().ok_or(DAMAGED)?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(DAMAGED)?);
            }
            b'a' | b's' | b'e' | b'u' => {
                let more = match opcode {
                    b'a' => self.last(1)?,
                    b's' => self.last(2)?,
                    _ => self.since_mark()?,
                };
                match &mut self.nodes[*self.stack.last().ok_or(DAMAGED)?] {
                    Node::List(items) | Node::Dict(items) => items.extend(more),
                    Node::Plain(_) => return Err(DAMAGED),
                }
            }
            b'c' | b'i' | b'o' | b'R' | b'b' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                return Err("it asks for code to be run, which no real dump does");
            }
            _ => return Err(DAMAGED),
        }
        Ok(())
    }

    fn take(&mut self, bytes: usize) -> Result<&'a [u8], &'static str> {
        self.rest.split_off(..bytes).ok_or(CUT)
    }

    fn unsigned(&mut self, bytes: usize) -> Result<usize, &'static str> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |high, &low| high << 8 | usize::from(low)))
    }

    /// Some bytes that follow their number.
    fn counted(&mut self, width: usize) -> Result<&'a [u8], &'static str> {
        let length = self.unsigned(width)?;
        self.take(length)
    }

    fn last(&mut self, count: usize) -> Result<Vec<usize>, &'static str> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(DAMAGED)?))
    }

    fn since_mark(&mut self) -> Result<Vec<usize>, &'static str> {
        let mark = self.marks.pop().ok_or(DAMAGED)?;
        self.last(self.stack.len().checked_sub(mark).ok_or(DAMAGED)?)
    }

    fn value(&self, node: usize, depth: u32, budget: &mut usize) -> Result<Value, &'static str> {
        let cost = match &self.nodes[node] {
            Node::Plain(Value::String(text)) => 1 + text.len() / 32,
            _ => 1,
        };
        let left = budget.checked_sub(cost).filter(|_| depth < MAX_DEPTH);
        *budget = left.ok_or("it nests too deeply, or repeats its parts without end")?;
        let mut item = |node| self.value(node, depth + 1, budget);
        match &self.nodes[node] {
            Node::Plain(value) => Ok(value.clone()),
            Node::List(items) => items.iter().copied().map(item).collect(),
            Node::Dict(items) => {
                let mut map = Map::new();
                for pair in items.chunks_exact(2) {
                    let key = item(pair[0])?;
                    map.insert(
                        key.as_str().map_or_else(|| key.to_string(), str::to_owned),
                        item(pair[1])?,
                    );
                }
                Ok(map.into())
            }
        }
    }
}
