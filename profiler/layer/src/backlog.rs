//! Records that wait for deferred ops.
//!
//! Analysis reads ops in the order of their calls, but a deferred op's time, its memory and whether
//! it was fused are known only once its pass has run. So it waits here, with all that follows it.

use std::collections::VecDeque;

use dltop_record::Writer;
use dltop_trace::events::{Kind, Share};
use dltop_trace::{Alloc, LayoutId, OpFlags, Record, TensorType, Timestamp};
use foldhash::HashMap;

/// Past this many records, the oldest are written as they are.
const MAX_RECORDS: usize = 1 << 12;

const MAX_TYPES: usize = 1 << 12;

#[derive(Default)]
pub(crate) struct Backlog {
    entries: VecDeque<Entry>,
    /// How many entries have left the front.
    written: usize,
    /// For each deferred op that has not run, its position from the first entry ever.
    waiting: HashMap<u64, usize>,
    /// A waiting op's layouts are indices into these, as the writer's numbers change with each segment.
    /// Each has the writer's number that it was last given, with that segment's generation.
    types: Vec<(TensorType, Option<(u64, LayoutId)>)>,
    type_indices: HashMap<Box<[u8]>, LayoutId>,
}

struct Entry {
    record: Record,
    /// The op's serial number, until its pass has run.
    deferred: Option<u64>,
    memory: Option<Alloc>,
}

impl Backlog {
    /// The index that stands for a tensor's type until its op is written.
    pub fn layout(&mut self, writer: &mut Writer, kind: &[u8]) -> Option<LayoutId> {
        if let Some(&index) = self.type_indices.get(kind) {
            return Some(index);
        }
        let Kind { dtype, element_bytes, device, shape, strides } = Kind::decode(kind)?;
        let index = LayoutId(self.types.len() as u32);
        let tensor = TensorType {
            dtype: writer.name(dtype),
            element_bytes,
            device: writer.name(device),
            shape: shape.into_iter().map(|length| length as u64).collect(),
            strides: strides.into_iter().map(|stride| stride as i64).collect(),
        };
        self.types.push((tensor, None));
        self.type_indices.insert(kind.into(), index);
        Some(index)
    }

    /// Adds a record. `deferred` is the serial number of an op that has yet to run.
    #[inline]
    pub fn push(&mut self, writer: &mut Writer, record: Record, deferred: Option<u64>) {
        if self.entries.is_empty() && deferred.is_none() {
            self.write(writer, record);
        } else {
            if let Some(serial) = deferred {
                self.waiting.insert(serial, self.written + self.entries.len());
            }
            self.entries.push_back(Entry { record, deferred, memory: None });
            self.write_ready(writer, MAX_RECORDS);
        }
        if self.types.len() > MAX_TYPES {
            self.flush(writer);
            self.types.clear();
            self.type_indices.clear();
        }
    }

    /// Adds memory that the deferred op `owner` allocated, to be written just before that op.
    pub fn allocate_for(&mut self, writer: &mut Writer, owner: u64, memory: Alloc) {
        match self.waiting.get(&owner) {
            Some(position) => self.entries[position - self.written].memory = Some(memory),
            None => self.push(writer, memory.into(), None),
        }
    }

    /// Divides a pass's time among its ops, of which the last holds the result. Returns the time of
    /// those ops that were written already.
    pub fn finish_pass(
        &mut self,
        writer: &mut Writer,
        ops: &[u8],
        mut start: Timestamp,
        duration_ns: u64,
    ) -> u64 {
        let shares = Share::decode(ops);
        let mut cost_left: u64 = shares.clone().map(|share| u64::from(share.cost)).sum();
        let (mut ns_left, mut unclaimed_ns) = (duration_ns, 0);
        for Share { serial, cost } in shares {
            let own_ns = (ns_left * u64::from(cost)).checked_div(cost_left).unwrap_or(0);
            ns_left -= own_ns;
            cost_left -= u64::from(cost);
            match self
                .waiting
                .remove(&serial)
                .map(|position| &mut self.entries[position - self.written])
            {
                Some(Entry { record: Record::Op(op), deferred, .. }) => {
                    op.start = start;
                    op.duration_ns += own_ns;
                    *deferred = None;
                    op.flags.set(OpFlags::FUSED, cost_left > 0);
                }
                _ => unclaimed_ns += own_ns.max(1),
            }
            start.0 += own_ns;
        }
        self.write_ready(writer, MAX_RECORDS);
        unclaimed_ns
    }

    /// Writes everything. An op that has not run has allocated nothing, and counts as fused.
    pub fn flush(&mut self, writer: &mut Writer) {
        self.write_ready(writer, 0);
    }

    /// Writes the records that wait for nothing, and as many more as leave `limit`.
    fn write_ready(&mut self, writer: &mut Writer, limit: usize) {
        while let Some(first) = self.entries.front() {
            if first.deferred.is_some() && self.entries.len() <= limit {
                return;
            }
            let Some(Entry { mut record, deferred, memory }) = self.entries.pop_front() else {
                return;
            };
            self.written += 1;
            if let (Some(serial), Record::Op(op)) = (deferred, &mut record) {
                self.waiting.remove(&serial);
                op.flags.set(OpFlags::FUSED, memory.is_none());
            }
            if let Some(memory) = memory {
                writer.emit(memory);
            }
            self.write(writer, record);
        }
    }

    #[inline]
    fn write(&mut self, writer: &mut Writer, mut record: Record) {
        if let Record::Op(op) = &mut record {
            let inputs = op.inputs.iter_mut().map(|input| &mut input.layout);
            for layout in inputs.chain(op.outputs.iter_mut().map(|output| &mut output.layout)) {
                let (tensor, known) = &mut self.types[layout.0 as usize];
                known.take_if(|(generation, _)| *generation != writer.generation());
                *layout =
                    known.get_or_insert_with(|| (writer.generation(), writer.layout(tensor))).1;
            }
        }
        writer.emit(record);
    }
}
