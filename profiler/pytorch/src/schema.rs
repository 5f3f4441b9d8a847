//! What each op does to its arguments, as `python/_dltop/schemas.py` describes it.

use dltop_trace::OpFlags;
use foldhash::HashMap;
use serde::Deserialize;

use crate::torch::Call;

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Ordinary,
    /// Its result is whatever was in the memory.
    Uninitialised,
    /// Its result has its one input's values, if it has that input's type and shape.
    Copy,
    /// It hands its input to code outside torch.
    Export,
    /// Its result is always a view of its first argument.
    View,
    /// Its input has been filled with the program's own data.
    Import,
    /// Not built in: it may write any argument, and read anything.
    Unknown,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Nature {
    Blank,
    Concat,
    Elementwise,
    HostRead,
    Informative,
}

/// Arguments that are written unless one of some others is zero or false.
#[derive(Deserialize)]
struct Updates {
    arguments: Vec<usize>,
    unless: Vec<usize>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Schema {
    name: String,
    overload: String,
    pub kind: Kind,
    nature: Option<Nature>,
    writes: Vec<usize>,
    /// Those of them that it does not read.
    replaces: Vec<usize>,
    updates: Option<Updates>,
    /// It is random, unless one of these arguments is zero or false.
    random_unless: Option<Vec<usize>>,
}

impl Schema {
    pub fn flags(&self) -> OpFlags {
        match self.nature {
            _ if self.kind == Kind::Unknown => OpFlags::OPAQUE,
            Some(Nature::Blank) => OpFlags::BLANK,
            Some(Nature::Concat) => OpFlags::CONCAT,
            Some(Nature::Elementwise) => OpFlags::ELEMENTWISE,
            Some(Nature::HostRead) => OpFlags::HOST_READ,
            Some(Nature::Informative) => OpFlags::INFORMATIVE,
            None => OpFlags::empty(),
        }
    }

    pub fn replaces(&self, position: usize) -> bool {
        self.replaces.contains(&position)
    }

    pub fn is_random(&self, call: &Call<'_>) -> bool {
        self.kind == Kind::Unknown
            || self.random_unless.as_ref().is_some_and(|off| !any_is_zero(call, off))
    }

    pub fn may_write(&self) -> bool {
        self.kind == Kind::Unknown || !self.writes.is_empty() || self.updates.is_some()
    }

    pub fn writes(&self, call: &Call<'_>, position: usize) -> bool {
        let updates = |updates: &Updates| {
            updates.arguments.contains(&position) && !any_is_zero(call, &updates.unless)
        };
        self.kind == Kind::Unknown
            || self.writes.contains(&position)
            || self.updates.as_ref().is_some_and(updates)
    }
}

fn any_is_zero(call: &Call<'_>, positions: &[usize]) -> bool {
    positions
        .iter()
        .any(|&position| call.inputs().nth(position).is_some_and(|value| value.is_zero()))
}

pub struct Schemas {
    by_name: HashMap<Box<[u8]>, Overloads>,
    unknown: Schema,
}

struct Overloads {
    number: usize,
    schemas: Vec<Schema>,
}

/// The built-in ops that a thread has met, by the address of their schema in torch. Those are never
/// freed.
pub struct Met(Vec<Option<(usize, OpName, &'static Schema)>>);

const MET_BITS: u32 = 9;

impl Default for Met {
    fn default() -> Self {
        Self(vec![None; 1 << MET_BITS])
    }
}

/// An op's name: the number of a built-in one, which saves copying it, or else its text.
#[derive(Clone)]
pub enum OpName {
    BuiltIn(usize, &'static [u8]),
    Other(Box<[u8]>),
}

impl Schemas {
    pub fn new(schemas: Vec<Schema>) -> Self {
        let mut by_name: HashMap<Box<[u8]>, Overloads> = HashMap::default();
        for schema in schemas {
            let new = Overloads { number: by_name.len(), schemas: Vec::new() };
            by_name.entry(schema.name.as_bytes().into()).or_insert(new).schemas.push(schema);
        }
        Self { by_name, unknown: Schema { kind: Kind::Unknown, ..Schema::default() } }
    }

    /// `None` for one of the ranges that torch reports in the same way as ops.
    #[inline]
    pub fn of(&'static self, call: &Call<'_>, met: &mut Met) -> Option<(OpName, &'static Schema)> {
        let address = call.schema();
        let slot =
            &mut met.0[address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - MET_BITS)];
        if let Some((_, name, schema)) = slot.as_ref().filter(|(known, ..)| *known == address) {
            return Some((name.clone(), schema));
        }
        let (name, schema) = self.look_up(call)?;
        if schema.kind != Kind::Unknown && call.has_schema() {
            *slot = Some((address, name.clone(), schema));
        }
        Some((name, schema))
    }

    fn look_up(&'static self, call: &Call<'_>) -> Option<(OpName, &'static Schema)> {
        let name = call.name();
        let Some((name, overloads)) = self.by_name.get_key_value(name) else {
            return is_op_name(name).then(|| (OpName::Other(name.into()), &self.unknown));
        };
        let overload = call.overload();
        let schema = overloads.schemas.iter().find(|schema| schema.overload.as_bytes() == overload);
        Some((OpName::BuiltIn(overloads.number, name), schema.unwrap_or(&self.unknown)))
    }
}

/// Whether it has the form `namespace::name`.
fn is_op_name(name: &[u8]) -> bool {
    let is_word = |word: &[u8]| {
        !word.is_empty() && word.iter().all(|&c| c.is_ascii_alphanumeric() || c == b'_')
    };
    let parting = name.windows(2).position(|pair| pair == b"::");
    parting.is_some_and(|at| is_word(&name[..at]) && is_word(&name[at + 2..]))
}
