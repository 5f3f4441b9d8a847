//! Where torch calls in, and what each thread has open.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use dltop_record::Writer;

use crate::files::OpenFile;
use crate::fork;
use crate::heap::Movement;
use crate::ops::OpenOps;
use crate::probe::{self, Probe};
use crate::ranges::{OpenRanges, Role};
use crate::sampling::ONE_OP_IN;
use crate::schema::Met;
use crate::stacks::Path;
use crate::state::State;
use crate::torch::{Call, Callback, Observer, Scope, WeakStorage};

#[derive(Default)]
pub struct Thread {
    /// The probe that all this belongs to. After a fork there is another.
    owner: usize,
    met: Met,
    pub ops: OpenOps,
    pub ranges: OpenRanges,
    pub path: Path,
    /// For looking at the stack where the step finder is not to know.
    pub side_path: Path,
    pub files: Vec<OpenFile>,
    /// The probe's own time on this thread.
    pub overhead_ns: u64,
    /// In a pool's worker, how many ops had started when the last task ended.
    pub ops_at_last_task: u64,
    /// To be dropped once nothing is locked or borrowed.
    pub dead: Vec<WeakStorage>,
}

thread_local! {
    static THREAD: RefCell<Thread> = RefCell::default();
    /// Memory that was allocated or freed while this thread was inside the probe.
    static LATE: RefCell<Vec<Movement>> = const { RefCell::new(Vec::new()) };
}

impl Thread {
    /// Runs `body`, which is no part of an op, and counts its time as the probe's own.
    pub fn aside<T>(
        &mut self,
        probe: &Probe,
        body: impl FnOnce(&mut State, &mut Writer, &mut Path) -> T,
    ) -> Option<T> {
        let entered = probe.recorder.now();
        probe.write(|state, writer| {
            let result = body(state, writer, &mut self.side_path);
            let spent = probe.recorder.now().ns_since(entered);
            state.steps.charge(spent);
            self.overhead_ns += spent;
            result
        })
    }
}

/// Each callback, with whether it is on while capturing, and between windows.
pub fn all() -> [(Callback, [bool; 2]); 4] {
    [
        (Callback::new::<Watcher<{ Scope::Function as u8 }>>(Scope::Function), [true, false]),
        (
            Callback::new::<Watcher<{ Scope::BackwardNode as u8 }>>(Scope::BackwardNode),
            [true, false],
        ),
        (Callback::new::<Watcher<{ Scope::User as u8 }>>(Scope::User), [true, true]),
        (Callback::new::<Ticker>(Scope::Function).sampled(ONE_OP_IN), [false, true]),
    ]
}

struct Ticker;

impl Observer for Ticker {
    unsafe fn start(_: usize) {
        // This op may be inside a kernel that holds a lock, such as a random generator's.
        if let Some(probe) = probe::started()
            && !probe.is_capturing()
            && !fork::is_under_way()
        {
            on_thread(probe, |thread| thread.tick(probe, None));
        }
    }

    unsafe fn end(_: usize) {}
}

struct Watcher<const SCOPE: u8>;

impl<const SCOPE: u8> Observer for Watcher<SCOPE> {
    unsafe fn start(record: usize) {
        let probe = probe::started().or_else(|| panic::catch_unwind(probe::start).ok()?);
        let Some(probe) = probe.filter(|probe| probe.recorder.is_recording()) else { return };
        // SAFETY: the caller's contract. Nothing reached from here asks for outputs.
        let call = unsafe { Call::new(&probe.host.torch, record) };
        on_thread(probe, |thread| {
            if SCOPE == Scope::User as u8 && !probe.is_capturing() {
                thread.tick(probe, Role::of(call.name(), Scope::User));
            }
            if !probe.is_capturing() {
                return;
            }
            if SCOPE == Scope::BackwardNode as u8 {
                thread.start_node(probe, &call);
            } else if SCOPE == Scope::User as u8 {
                thread.start_range(probe, &call, Scope::User);
            } else if let Some((name, schema)) = probe.host.schemas.of(&call, &mut thread.met) {
                thread.start_op(probe, &call, name, schema);
            } else {
                thread.start_range(probe, &call, Scope::Function);
            }
        });
    }

    unsafe fn end(record: usize) {
        let Some(probe) = probe::started() else { return };
        // SAFETY: the caller's contract. Nothing reached from here asks for inputs.
        let call = unsafe { Call::new(&probe.host.torch, record) };
        on_thread(probe, |thread| {
            if thread.ops.innermost_is(&call) {
                thread.end_op(probe, &call);
            } else {
                thread.end_range(probe, &call);
            }
        });
    }
}

/// Records an event, after those of the op that this thread is in.
pub fn emit(probe: &'static Probe, event: Movement) {
    let mut event = Some(event);
    on_thread(probe, |thread| thread.ops.defer(&mut event));
    let Some(event) = event else { return };
    let mut late = LATE.try_with(RefCell::take).unwrap_or_default();
    let written = probe.recorder.write(|writer| {
        late.drain(..).chain([event]).for_each(|it| it.write(writer, probe.recorder.now()));
    });
    // The probe has re-entered itself. The event waits for the next one.
    if written.is_none() && probe.recorder.is_recording() {
        late.push(event);
        let _ = LATE.try_with(|slot| slot.replace(late));
    }
}

/// Runs `body`. A panic in it ends the recording, and never reaches torch.
pub fn guarded(probe: &Probe, body: impl FnOnce()) {
    if panic::catch_unwind(AssertUnwindSafe(body)).is_err() {
        probe.recorder.give_up("an internal error");
    }
}

pub fn on_thread(probe: &'static Probe, body: impl FnOnce(&mut Thread)) {
    guarded(probe, || {
        // This fails only while the thread is ending.
        let dead = THREAD.try_with(|thread| {
            let mut thread = thread.try_borrow_mut().ok()?;
            let owner = ptr::from_ref(probe).addr();
            if thread.owner != owner {
                *thread = Thread { owner, ..Thread::default() };
            }
            body(&mut thread);
            (!thread.dead.is_empty()).then(|| std::mem::take(&mut thread.dead))
        });
        drop(dead);
    });
}
