//! Finds the name and the schema of the op that torch is calling.

use dltop_pytorch_core::{Kind, Name, Schema};
use foldhash::HashMap;

use super::ranges::ENGINE;
use crate::sys::torch::Starting;

const CACHE_BITS: u32 = 9;

/// The built-in ops.
pub struct Schemas {
    by_name: HashMap<String, Overloads>,
    unknown: Schema,
}

struct Overloads {
    number: u32,
    schemas: Vec<Schema>,
}

/// The built-in ops that a thread has run, by the address of their schema in torch. Torch never frees
/// those.
pub struct SchemaCache(Vec<Option<(usize, Name, &'static Schema)>>);

impl Default for SchemaCache {
    fn default() -> Self {
        Self(vec![None; 1 << CACHE_BITS])
    }
}

impl Schemas {
    pub fn new(schemas: Vec<Schema>) -> Self {
        let mut by_name: HashMap<String, Overloads> = HashMap::default();
        for schema in schemas {
            let new = Overloads { number: by_name.len() as u32, schemas: Vec::new() };
            by_name.entry(schema.name.clone()).or_insert(new).schemas.push(schema);
        }
        Self { by_name, unknown: Schema::unknown() }
    }

    /// `None` for one of the ranges that torch reports in the same way as ops.
    #[inline]
    pub fn of(
        &'static self,
        call: &Starting<'_>,
        cache: &mut SchemaCache,
    ) -> Option<(Name, &'static Schema)> {
        let address = call.schema();
        let slot =
            &mut cache.0[address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - CACHE_BITS)];
        if let Some((known, name, schema)) = slot
            && *known == address
        {
            return Some((name.clone(), schema));
        }
        let (name, schema) = self.look_up(call)?;
        if schema.kind != Kind::Unknown && call.has_schema() {
            *slot = Some((address, name.clone(), schema));
        }
        Some((name, schema))
    }

    fn look_up(&'static self, call: &Starting<'_>) -> Option<(Name, &'static Schema)> {
        let name = Some(call.name()).filter(|name| !name.starts_with(ENGINE))?;
        let name = str::from_utf8(name).ok()?;
        let Some((name, overloads)) = self.by_name.get_key_value(name) else {
            return is_op_name(name).then(|| (Name::Other(name.into()), &self.unknown));
        };
        let overload = call.overload();
        let schema = overloads.schemas.iter().find(|schema| schema.overload.as_bytes() == overload);
        Some((Name::BuiltIn(overloads.number, name), schema.unwrap_or(&self.unknown)))
    }
}

/// Whether it has the form `namespace::name`.
fn is_op_name(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_')
    };
    name.split_once("::").is_some_and(|(space, op)| is_word(space) && is_word(op))
}
