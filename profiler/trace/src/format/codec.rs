//! Records as bytes: a kind, a length, then the fields.
//!
//! Times and ids are stored as deltas. Deltas are small, and the same from step to step, which is
//! what lets a step compress to little more than its timings.

use crate::{Alloc, Free, OpId, Record, Timestamp};

/// Records that will form one chunk.
#[derive(Debug, Default)]
pub struct Batch {
    pub(super) bytes: Vec<u8>,
    records: u32,
    pub(super) cursor: Cursor,
}

impl Batch {
    /// Appends a record.
    pub fn push(&mut self, record: Record) {
        self.push_ref(&record);
    }

    /// As [`Batch::push`], without moving the record.
    pub fn push_ref(&mut self, record: &Record) {
        match record {
            Record::Op(op) => self.push_op(op),
            Record::InnerOp(op) => self.push_inner_op(op),
            Record::Range(range) => self.push_range(range),
            Record::Alloc(alloc) => self.push_alloc(alloc),
            Record::Free(free) => self.push_free(free),
            record => {
                let fields_at = self.begin(record.code());
                record.write_fields(&mut self.bytes);
                self.end(fields_at);
            }
        }
    }

    /// Returns where the record's fields start. Nearly all are under 128 bytes, so that their length
    /// fits the one byte reserved here.
    #[inline(always)]
    pub(super) fn begin(&mut self, code: u8) -> usize {
        self.bytes.extend([code, 0]);
        self.bytes.len()
    }

    #[inline(always)]
    pub(super) fn end(&mut self, fields_at: usize) {
        match self.bytes.len() - fields_at {
            length @ ..0x80 => self.bytes[fields_at - 1] = length as u8,
            length => self.set_long_length(fields_at - 1, length),
        }
        self.records += 1;
    }

    #[cold]
    fn set_long_length(&mut self, at: usize, length: usize) {
        self.bytes.splice(at..=at, postcard::to_stdvec(&length).unwrap_or_default());
    }

    /// How many records it holds.
    pub fn records(&self) -> u32 {
        self.records
    }

    /// The records, encoded.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// Reads the records of one unpacked chunk, skipping kinds from later releases. Returns the number
/// of records, skipped ones included, before the end, or before one that is malformed.
pub fn read_records(mut bytes: &[u8], mut each: impl FnMut(&mut Record)) -> u32 {
    let mut cursor = Cursor::default();
    let mut read = 0;
    while let Ok(((code, fields), rest)) = postcard::take_from_bytes::<(u8, &[u8])>(bytes) {
        let absolute = |record: &mut Record| {
            cursor.make_absolute(record);
            each(record);
        };
        if Record::read_fields(code, fields, absolute).is_err() {
            break;
        }
        read += 1;
        bytes = rest;
    }
    read
}

/// The last absolute numbers seen in a chunk. A kind of record added later must not change them,
/// because a reader that skips it would lose its place.
#[derive(Debug, Default)]
pub(super) struct Cursor {
    pub time: u64,
    pub op: u64,
    pub block: u64,
}

impl Cursor {
    /// Turns a record's deltas back into absolute numbers.
    fn make_absolute(&mut self, record: &mut Record) {
        match record {
            Record::Op(op) => {
                let id = add_delta(&mut self.op, &mut op.id.0);
                op.value.0 = id.wrapping_sub(op.value.0);
                op.forward = op.forward.map(|forward| OpId(id.wrapping_sub(forward.0)));
                for input in &mut op.inputs {
                    input.producer.0 = id.wrapping_sub(input.producer.0);
                    input.value.0 = input.producer.0.wrapping_sub(input.value.0);
                }
                self.time(&mut op.start);
            }
            Record::InnerOp(op) => self.time(&mut op.start),
            Record::Range(range) => self.time(&mut range.start),
            Record::Alloc(Alloc { block, time, .. }) | Record::Free(Free { block, time, .. }) => {
                add_delta(&mut self.block, block);
                self.time(time);
            }
            _ => {}
        }
    }

    fn time(&mut self, time: &mut Timestamp) {
        add_delta(&mut self.time, &mut time.0);
    }
}

/// Replaces a zigzag-coded delta from `last` by its absolute number, which becomes `last`.
fn add_delta(last: &mut u64, field: &mut u64) -> u64 {
    *last = last.wrapping_add((*field >> 1) ^ (*field & 1).wrapping_neg());
    *field = *last;
    *last
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Escape, EscapeKind};

    fn read(bytes: &[u8]) -> (Vec<Record>, u32) {
        let mut records = Vec::new();
        let count = read_records(bytes, |record| records.push(record.clone()));
        (records, count)
    }

    #[test]
    fn kinds_fields_and_codes_from_a_later_release_do_not_stop_the_reader() {
        let unknown_kind = [200, 3, 1, 2, 3];
        let escape_with_a_new_code_and_a_new_field = [35, 4, 7, 99, 0xaa, 0xbb];
        let plain_escape = [35, 2, 8, 1];
        let bytes = [&unknown_kind[..], &escape_with_a_new_code_and_a_new_field, &plain_escape];
        let expected = vec![
            Escape { producer: OpId(7), kind: EscapeKind::Unknown }.into(),
            Escape { producer: OpId(8), kind: EscapeKind::Overwritten }.into(),
        ];
        assert_eq!(read(&bytes.concat()), (expected, 3));
    }

    #[test]
    fn a_malformed_record_ends_the_chunk() {
        let (records, count) = read(&[35, 2, 8, 1, 35, 1, 8, 35, 2, 9, 1]);
        assert_eq!((records.len(), count), (1, 1));
    }
}
