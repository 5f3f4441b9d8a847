//! Each thread's own state, and the way into it.

use std::cell::{RefCell, RefMut};
use std::{mem, ptr};

use dltop_pytorch_core::{Event, Now, Sink};

use super::compiler::Compiling;
use super::context::Context;
use super::files::OpenFiles;
use super::ops::OpenOps;
use super::process::Probe;
use super::ranges::OpenRanges;
use super::schemas::SchemaCache;

#[derive(Default)]
pub struct Thread {
    /// The address of the probe that all this belongs to. After a fork there is another.
    owner: usize,
    pub context: Context,
    pub schemas: SchemaCache,
    pub ops: OpenOps,
    pub ranges: OpenRanges,
    pub compiling: Option<Compiling>,
    pub files: OpenFiles,
    /// In a pool's worker, how many ops had started when the last task ended.
    pub ops_at_last_task: u64,
}

impl Thread {
    #[cold]
    fn begin(&mut self, probe: &Probe, owner: usize) {
        let (context, ops) = (Context::new(probe), OpenOps::new(probe));
        *self = Self { owner, context, ops, ..Self::default() };
    }
}

#[derive(Default)]
struct Local {
    /// Borrowed for as long as the thread is inside the probe.
    thread: RefCell<Thread>,
    /// The events that came meanwhile.
    late: RefCell<Vec<Event<'static>>>,
}

thread_local! {
    static LOCAL: Local = Local::default();
}

/// Runs `body` with the calling thread's state, unless the thread is inside the probe already, is
/// ending, or is compiling. A panic in it ends the recording, and never reaches torch.
pub fn on_thread(probe: &'static Probe, body: impl FnOnce(&mut Thread)) {
    even_while_compiling(probe, |thread| {
        // The compiler runs the model's modules, ops and backward pass on tensors that it makes up.
        if thread.compiling.is_none() {
            body(thread);
        }
    });
}

pub fn even_while_compiling(probe: &'static Probe, body: impl FnOnce(&mut Thread)) {
    probe.guarded(|| {
        let _ = LOCAL.try_with(|local| {
            let Ok(mut thread) = local.thread.try_borrow_mut() else { return };
            let owner = ptr::from_ref(probe).addr();
            if thread.owner != owner {
                thread.begin(probe, owner);
            }
            body(&mut thread);
            if !local.late.borrow().is_empty() || !thread.context.dead.is_empty() {
                tidy_up(probe, local, thread);
            }
        });
    });
}

#[cold]
fn tidy_up(probe: &Probe, local: &Local, mut thread: RefMut<'_, Thread>) {
    let late = local.late.take();
    if !late.is_empty() {
        write(probe, late);
    }
    // Dropping these can take the GIL, and can call the probe again.
    let dead = mem::take(&mut thread.context.dead);
    drop(thread);
    drop(dead);
}

/// Records an event that comes from no callback. It follows the events of the op that the thread is
/// in. If the thread is inside the probe, no lock is taken: the event is written as the thread leaves.
pub fn emit(probe: &'static Probe, event: impl FnOnce(Now) -> Event<'static>) {
    let mut event = Some(event);
    on_thread(probe, |Thread { context, ops, .. }| {
        if let Some(time) = ops.last_time()
            && let Some(event) = event.take()
        {
            ops.defer(event(context.at(time)));
        } else if let Some(event) = event.take_if(|_| !dltop_record::is_writing()) {
            let now = context.at(probe.recorder.now());
            probe.write_between_windows(|_, sink| sink.push(event(now)));
        }
    });
    let Some(event) = event else { return };
    let event = event(probe.now());
    if LOCAL.try_with(|local| local.thread.try_borrow().is_err()).unwrap_or(false)
        || dltop_record::is_writing()
    {
        let _ = LOCAL.try_with(|local| local.late.borrow_mut().push(event));
    } else {
        write(probe, [event]);
    }
}

fn write(probe: &Probe, events: impl IntoIterator<Item = Event<'static>>) {
    probe.write_between_windows(|_, sink| {
        for event in events {
            sink.push_any(event);
        }
    });
}
