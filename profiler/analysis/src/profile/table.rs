//! The table of totals: a row for each op at each site, and one for each op that ran inside others.

use std::hash::BuildHasher;
use std::mem;
use std::sync::Arc;

use dltop_trace::{Capabilities, NameId, Phase, StackId};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::{Call, Cost, Granularity, Profile, ShapeCost, SiteCost};
use crate::Definitions;
use crate::resolve::{Context, ResolvedOp};
use crate::timeline::Part;

/// Past this many sites a new one counts with no module, and past twice as many, with no stack. A
/// program may give its modules a new name in every step.
const MAX_SITES: usize = 1 << 16;
/// Past this many shapes, an op counts under its name alone.
const MAX_SHAPES: usize = 1 << 14;
const INPUTS_NAMED: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RowKey {
    pub op: NameId,
    pub scope: Option<NameId>,
    pub stack: Option<StackId>,
    pub phase: Phase,
}

#[derive(Clone)]
pub(super) struct Row {
    pub key: RowKey,
    /// The position of its innermost frame in `Table::calls`.
    call: Option<usize>,
    /// Before the interval under way.
    pub closed: Cost,
    /// In that interval, whose part of the run is known only when it ends.
    open: Cost,
    /// In the intervals of `Table::measured_part`.
    measured: Cost,
}

impl Row {
    pub fn total(&self) -> Cost {
        let mut total = self.closed.clone();
        total.add(&self.open);
        total
    }
}

#[derive(Clone, Default)]
pub(super) struct Table {
    granularity: Granularity,
    pub rows: Vec<Row>,
    row_positions: HashMap<RowKey, usize>,
    /// The rows that have calls in the interval under way.
    open_rows: Vec<usize>,
    /// The furthest part of the run that an interval has ended in.
    measured_part: Part,
    /// The ops that ran inside others, and those that only hold others.
    pub inner: HashMap<NameId, Cost>,
    /// The inner ops that count as part of their parent's call.
    pub namesakes: u64,
    pub shapes: Vec<ShapeCost>,
    shape_positions: HashMap<(NameId, Option<u64>), usize>,
    calls: Vec<Call>,
    call_positions: HashMap<StackId, usize>,
}

impl Table {
    pub fn new(granularity: Granularity) -> Self {
        Self { granularity, ..Self::default() }
    }

    /// Counts a top-level op, and returns the position of its row.
    #[inline]
    pub fn count_op(&mut self, op: &ResolvedOp, context: &Context) -> usize {
        if let Some(namesake_ns) = op.namesake_ns {
            self.uncount_namesake(op.name, namesake_ns);
        }
        let key = RowKey { op: op.name, scope: op.scope, stack: op.stack, phase: op.phase };
        let position = self.row_of(key, context);
        let row = &mut self.rows[position];
        if row.open.calls == 0 {
            self.open_rows.push(position);
        }
        row.open.count_op(op);
        if self.granularity == Granularity::Full {
            row.closed.durations.count(op.duration_ns);
        }
        position
    }

    /// Counts a top-level op by the types of its inputs, and returns the position of that shape.
    pub fn count_shape(&mut self, op: &ResolvedOp, definitions: &Definitions) -> usize {
        let inputs = || op.inputs.iter().take(INPUTS_NAMED).map(|input| &input.tensor);
        let signature =
            inputs().fold(0, |all, tensor| FixedState::default().hash_one((all, tensor.key)));
        let mut key = (op.name, Some(signature));
        if self.shapes.len() >= MAX_SHAPES && !self.shape_positions.contains_key(&key) {
            key.1 = None;
        }
        let position = *self.shape_positions.entry(key).or_insert_with(|| {
            let mut types: Vec<&str> = inputs().map(|tensor| &*tensor.text).collect();
            if op.inputs.len() > INPUTS_NAMED {
                types.push("…");
            }
            let inputs: Arc<str> =
                key.1.map_or("(other shapes)".into(), |_| types.join(" ").into());
            let op = definitions.name(op.name);
            self.shapes.push(ShapeCost { op, inputs, cost: Cost::default() });
            self.shapes.len() - 1
        });
        let cost = &mut self.shapes[position].cost;
        cost.count_op(op);
        cost.durations.count(op.duration_ns);
        position
    }

    #[inline]
    pub fn count_inner(&mut self, name: NameId, self_ns: u64, total_ns: u64) {
        let cost = self.inner.entry(name).or_default();
        cost.count_call(self_ns, total_ns);
        if self.granularity == Granularity::Full {
            cost.durations.count(total_ns);
        }
    }

    /// The inner op that ended last has proved to be part of its parent's call. Its self time stays.
    pub fn uncount_namesake(&mut self, name: NameId, duration_ns: u64) {
        if let Some(cost) = self.inner.get_mut(&name) {
            cost.uncount_call(duration_ns);
            self.namesakes += 1;
        }
    }

    pub fn close_interval(&mut self, part: Part) {
        if part > self.measured_part {
            self.restart_measuring(part);
        }
        for position in self.open_rows.drain(..) {
            let row = &mut self.rows[position];
            let open = mem::take(&mut row.open);
            row.closed.add(&open);
            if part == self.measured_part {
                row.measured.add(&open);
            }
        }
    }

    /// From now on, `measured` counts this part of the run.
    pub fn restart_measuring(&mut self, part: Part) {
        self.measured_part = part;
        if self.granularity > Granularity::Ops {
            self.rows.iter_mut().for_each(|row| row.measured = Cost::default());
        }
    }

    /// The rows with their names.
    pub fn profile(&self, definitions: &Definitions) -> Profile {
        let site = |row: &Row| SiteCost {
            op: definitions.name(row.key.op),
            scope: row.key.scope.map(|scope| definitions.name(scope)),
            call: row.call,
            phase: row.key.phase,
            cost: row.total(),
            measured: row.measured.clone(),
        };
        Profile {
            calls: self.calls.clone(),
            sites: self.rows.iter().map(site).collect(),
            shapes: self.shapes.clone(),
            ..Profile::default()
        }
    }

    #[inline]
    pub fn row_of(&mut self, mut key: RowKey, context: &Context) -> usize {
        // The report lists a program's spans by line.
        if self.granularity == Granularity::Ops
            && !context.process.capabilities.contains(Capabilities::SPANS)
        {
            key = RowKey { scope: None, stack: None, ..key };
        }
        match self.row_positions.get(&key) {
            Some(&position) => position,
            None => self.add_row(key, &context.definitions),
        }
    }

    #[cold]
    fn add_row(&mut self, mut key: RowKey, definitions: &Definitions) -> usize {
        if self.rows.len() >= MAX_SITES {
            key.scope = None;
        }
        if self.rows.len() >= 2 * MAX_SITES && !self.row_positions.contains_key(&key) {
            key.stack = None;
        }
        let position = *self.row_positions.entry(key).or_insert(self.rows.len());
        if position == self.rows.len() {
            let call = self.add_calls(key.stack, definitions);
            let empty = Cost::default;
            self.rows.push(Row { key, call, closed: empty(), open: empty(), measured: empty() });
        }
        position
    }

    /// Adds the frames of a stack that are new, and returns the position of its innermost.
    fn add_calls(&mut self, stack: Option<StackId>, definitions: &Definitions) -> Option<usize> {
        let frames: Vec<_> = definitions.own_frames(stack).collect();
        let mut caller: Option<usize> = None;
        for frame in frames.into_iter().rev() {
            let calls = &mut self.calls;
            let position = *self.call_positions.entry(frame.id).or_insert_with(|| {
                let wrapper = caller.map(|at| &calls[at]).filter(|call| call.place.only_forwards());
                let caller = wrapper.map_or(caller, |wrapper| wrapper.caller);
                calls.push(Call { caller, place: definitions.place(&frame.location) });
                calls.len() - 1
            });
            caller = Some(position);
        }
        caller
    }
}
