//! The ops of the stretch that is under way.

use std::sync::Arc;

use dltop_trace::{Op, OpFlags, OpId, Phase, TensorFlags, ValueId};
use smallvec::SmallVec;

use super::site::SiteIndex;
use crate::definitions::{Definitions, Tensor};
use crate::nesting::Entries;

/// A stretch with more ops than this is settled in parts.
const MOST_CALLS: usize = 1 << 17;

/// One op, with what has become of its result so far.
pub(super) struct Call {
    pub id: OpId,
    pub site: SiteIndex,
    pub value: ValueId,
    pub flags: OpFlags,
    pub entries: Entries,
    pub inputs: SmallVec<[(OpId, Arc<Tensor>); 3]>,
    /// The earlier ops whose results it writes into.
    pub overwrites: SmallVec<[OpId; 1]>,
    /// The later calls that write into its result.
    pub overwritten_by: SmallVec<[usize; 1]>,
    /// A digest of the values that were computed from its result.
    pub readers: u64,
    pub escaped: bool,
    /// Whether it works on single numbers only, which no one would hoist.
    pub trivial: bool,
    pub forward_ns: u64,
    pub backward_ns: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub(super) struct Window {
    /// In the order of their ids.
    pub calls: Vec<Call>,
    /// The optimiser's ops, in order too.
    pub updates: Vec<OpId>,
}

impl Window {
    /// Adds an op. Gives the ops whose results it writes in a way that the window cannot follow.
    pub fn push(
        &mut self,
        op: &Op,
        site: Option<SiteIndex>,
        entries: Entries,
        definitions: &Definitions,
    ) -> SmallVec<[OpId; 1]> {
        let written = op.inputs.iter().filter(|input| input.flags.contains(TensorFlags::WRITTEN));
        let overwrites: SmallVec<[OpId; 1]> = written.map(|input| input.producer).collect();
        let in_order = self.calls.last().is_none_or(|last| last.id < op.id);
        let Some(site) = site.filter(|_| in_order) else {
            if op.phase == Phase::Optimizer && !overwrites.is_empty() {
                self.updates.push(op.id);
            }
            return overwrites;
        };

        let (position, mut unfollowed) = (self.calls.len(), SmallVec::new());
        for &producer in &overwrites {
            match self.position(producer) {
                Some(earlier) => self.calls[earlier].overwritten_by.push(position),
                None => unfollowed.push(producer),
            }
        }
        for input in op.inputs.iter().filter(|input| !input.flags.contains(TensorFlags::WRITTEN)) {
            if let Some(earlier) = self.position(input.producer) {
                self.calls[earlier].readers = mix(self.calls[earlier].readers, op.value.0);
            }
        }
        let inputs: SmallVec<[_; 3]> =
            op.inputs.iter().map(|each| (each.producer, definitions.tensor(each.layout))).collect();
        let (mut bytes, mut elements) = (0_u64, 0);
        for output in &op.outputs {
            let tensor = definitions.tensor(output.layout);
            (bytes, elements) = (bytes.saturating_add(tensor.bytes), elements.max(tensor.elements));
        }
        let scalar_inputs = inputs.iter().all(|(_, tensor)| tensor.elements <= 1);
        self.calls.push(Call {
            id: op.id,
            site,
            value: op.value,
            flags: op.flags,
            entries,
            inputs,
            overwrites,
            overwritten_by: SmallVec::new(),
            readers: 0,
            escaped: false,
            trivial: elements == 0 || elements == 1 && scalar_inputs,
            forward_ns: op.duration_ns,
            backward_ns: 0,
            bytes,
        });
        unfollowed
    }

    /// Adds a backward op's time to the call whose gradient it computes.
    pub fn charge_backward(&mut self, op: &Op) {
        if let Some(position) = op.forward.and_then(|forward| self.position(forward)) {
            let call = &mut self.calls[position];
            call.backward_ns = call.backward_ns.saturating_add(op.duration_ns);
        }
    }

    /// Whether the op was here to be marked.
    pub fn mark_escaped(&mut self, op: OpId) -> bool {
        self.position(op).inspect(|&position| self.calls[position].escaped = true).is_some()
    }

    pub fn position(&self, op: OpId) -> Option<usize> {
        self.calls.binary_search_by_key(&op, |call| call.id).ok()
    }

    pub fn is_full(&self) -> bool {
        self.calls.len() + self.updates.len() >= MOST_CALLS
    }

    /// For each call, a digest of all that was later written into its result, or `None` if that
    /// is not known. Two equal results can stand in for each other only if these agree too.
    pub fn fates(&self) -> Vec<Option<u64>> {
        let mut fates = vec![None; self.calls.len()];
        for (position, call) in self.calls.iter().enumerate().rev() {
            // A state that is read and then overwritten is gone from a hoisted result, so whatever
            // read it must be hoisted too.
            let readers = if call.overwritten_by.is_empty() { 0 } else { call.readers };
            let start = (!call.escaped).then_some(mix(readers, call.value.0));
            fates[position] = call
                .overwritten_by
                .iter()
                .fold(start, |digest, &writer| Some(mix(digest?, fates[writer]?)));
        }
        fates
    }
}

fn mix(digest: u64, more: u64) -> u64 {
    (digest ^ more).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}
