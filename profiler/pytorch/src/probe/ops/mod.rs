//! Follows each op from its start to its end.
//!
//! A top-level op is recorded whole. An op inside it is only timed, and asked whether it writes or
//! draws random numbers.

mod arguments;
mod checks;
mod content;
mod cost;
mod debug;
mod deferred;
mod device;
mod top_level;

use dltop_pytorch_core::{Event, Kind, Name, Schema, TopLevelOp};
use dltop_trace::{InnerOp, NameId, OpFlags, Timestamp};

use deferred::Deferred;
pub use top_level::set_forward_mode;
use top_level::{Timing, TopLevel};

use super::context::Context;
use super::encoder::Encoder;
use super::files::OpenFiles;
use super::process::Probe;
use super::ranges::OpenRanges;
use crate::sys::torch::{Boxing, Ending, Starting, Value};

struct OpenOp {
    record: usize,
    name: Name,
    start: Timestamp,
    inner_before: u64,
    /// The argument of the top-level op that this one converts for autocast.
    casts: Option<usize>,
}

/// The ops that a thread is in.
#[derive(Default)]
pub struct OpenOps {
    /// Outermost first.
    open: Vec<OpenOp>,
    top: TopLevel,
    /// When an op last started or ended.
    last_time: Timestamp,
    /// Counts the inner ops that have ended.
    inner: u64,
    deferred: Deferred,
    boxing: Option<Boxing>,
}

impl OpenOps {
    pub fn new(probe: &Probe) -> Self {
        Self { boxing: probe.host.switchboard.boxing(), ..Self::default() }
    }

    pub fn is_innermost(&self, call: &Ending<'_>) -> bool {
        self.open.last().is_some_and(|op| op.record == call.address())
    }

    /// While an op is open, a time that is near enough for the memory that it allocates.
    pub fn last_time(&self) -> Option<Timestamp> {
        (!self.open.is_empty()).then_some(self.last_time)
    }

    /// Keeps an event until the open top-level op ends.
    #[inline(always)]
    pub fn defer(&mut self, event: Event<'static>) {
        self.deferred.push(event);
    }

    /// Writes those events now.
    pub fn write_deferred(&mut self, sink: &mut Encoder<'_>) {
        self.deferred.write(sink);
    }

    /// Whether the thread is in an op that is to be recorded.
    pub fn is_captured(&mut self) -> bool {
        self.top.op().is_some()
    }

    pub fn start(
        &mut self,
        probe: &Probe,
        context: &mut Context,
        ranges: &OpenRanges,
        files: &mut OpenFiles,
        call: &Starting<'_>,
        (name, schema): (Name, &Schema),
    ) {
        let start;
        let mut casts = None;
        if self.open.is_empty() {
            self.box_results(false);
            probe.sampler.note_progress();
            context.open_op.set(call);
            start = self.top.start(probe, context, ranges, files, call, (name.clone(), schema));
        } else {
            start = probe.recorder.now();
            if let Some(top) = self.top.op() {
                note_inner_op(top, call, schema);
                if self.open.len() == 1 && schema.kind == Kind::Copy {
                    casts = cast_argument(top, call);
                }
            }
        }
        self.last_time = start;
        self.open.push(OpenOp {
            record: call.address(),
            name,
            start,
            inner_before: self.inner,
            casts,
        });
    }

    pub fn end(&mut self, probe: &Probe, context: &mut Context, call: &Ending<'_>) {
        let Some(OpenOp { name, start, inner_before, casts, .. }) = self.open.pop() else { return };
        let end = probe.recorder.now();
        self.last_time = end;
        let inner_ops = self.inner - inner_before;
        let elapsed_ns = end.ns_since(start);
        let duration_ns = elapsed_ns - self.top.callback_cost.inside(elapsed_ns, inner_ops);
        if self.open.is_empty() {
            self.box_results(true);
            context.open_op.clear();
            let timing = Timing { start, end, duration_ns, inner_ops };
            self.top.end(probe, context, call, &timing, &mut self.deferred);
            return self.deferred.clear();
        }

        self.inner += 1;
        self.top.examined.note_inner_op(&name);
        if let Some(index) = casts
            && let Some(top) = self.top.op()
        {
            top.arguments[index].cast_ns += duration_ns;
        }
        let (thread, depth) = (context.path.thread, self.open.len().min(u16::MAX.into()) as u16);
        let op = InnerOp { name: NameId::default(), thread, depth, start, duration_ns };
        self.deferred.push(Event::InnerOp(name, op));
        if self.deferred.is_full() {
            probe.write(|_, sink| self.deferred.write(sink));
            self.deferred.clear();
        }
    }

    fn box_results(&self, is_wanted: bool) {
        self.boxing.as_ref().inspect(|boxing| boxing.set_results(is_wanted));
    }
}

/// What an inner op does, the top-level op does too.
#[inline]
fn note_inner_op(top: &mut TopLevelOp, call: &Starting<'_>, schema: &Schema) {
    let is_zero = |&position: &usize| call.is_zero(position);
    if schema.is_random(is_zero) {
        top.set_impure();
    }
    top.flags |= schema.flags() & OpFlags::INFORMATIVE;
    if !schema.may_write() {
        return;
    }
    for (position, value) in call.inputs().enumerate() {
        if !schema.access(position, is_zero).is_empty() {
            value.for_each_tensor(&mut |tensor| {
                top.inner_writes.extend(tensor.storage().map(|storage| storage.info().address));
            });
        }
    }
}

/// The index of the top-level op's argument that a copy converts, if autocast is on.
fn cast_argument(top: &TopLevelOp, copy: &Starting<'_>) -> Option<usize> {
    let modes = top.context.modes;
    modes.cpu_autocast.or(modes.cuda_autocast)?;
    let Value::Tensor(source) = copy.inputs().next()? else { return None };
    top.arguments.iter().position(|argument| argument.tensor.address == source.address())
}
