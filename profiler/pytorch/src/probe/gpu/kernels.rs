//! Traces every kernel with CUPTI while ops are captured, and gives CUPTI up to any other profiler.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, mem};

use dltop_frameworks::kernels;
use dltop_pytorch_core::{Caller, Event, LaunchedBy, Launches, Name, Sink};
use dltop_trace::{Kernel, KernelKind, KernelTiming, MarkKind, NameId, ThreadId};
use foldhash::HashMap;

use super::parts::KERNELS;
use crate::probe::lifecycle::ATTACHED_FROM;
use crate::probe::lock::{assert_unlocked, lock};
use crate::probe::process::{PROBE, Probe};
use crate::probe::thread::{Thread, even_while_compiling};
use crate::sys::Failure;
use crate::sys::cuda::cupti::{self, Activity, Subscription, Work};

/// The records that may wait to be written, and the names that are remembered.
const MAX_RECORDS: usize = 1 << 18;
/// The packages of profilers that call CUPTI themselves, and so cannot be heard doing it.
const OTHER_CLIENTS: [&str; 3] =
    ["/torch/profiler/_cuspy/", "/triton/profiler/", "-packages/cupti/"];

const LOST: &str =
    "CUPTI lost some kernels. The steps that they may belong to have no figures of the GPU.";

thread_local! {
    /// The runtime's call and the driver's inside it have one correlation id.
    static LAST_LAUNCH: Cell<u32> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct Tracer {
    is_tracing: AtomicBool,
    /// CUPTI is called under this lock, and its callbacks never take it.
    session: Mutex<Option<Session>>,
    /// No other lock is taken while one of these two is held.
    launches: Mutex<Launches>,
    ran: Mutex<Vec<Activity>>,
    has_overflowed: AtomicBool,
}

struct Session {
    subscription: Subscription,
    names: HashMap<Work, (Name, KernelKind)>,
    /// The recording that the launches belong to.
    epoch: Option<u64>,
}

/// Comes as the probe is installed, so that no start of torch's profiler is missed.
pub fn prepare(libraries: &str) {
    if !KERNELS.is_on() {
    } else if ATTACHED_FROM.get().is_some() {
        KERNELS
            .stand_down(&"in a program that was already running, another profiler may have CUPTI");
    } else if let Err(failure) = cupti::prepare::<Tracer>(libraries) {
        KERNELS.stand_down(&failure);
    }
}

/// Python is importing the file that `descriptor` has open.
pub fn note_import(descriptor: c_int) {
    if KERNELS.is_on()
        && let Ok(path) = fs::read_link(format!("/proc/self/fd/{descriptor}"))
        && OTHER_CLIENTS.iter().any(|folder| path.to_string_lossy().contains(folder))
    {
        <Tracer as cupti::Client>::make_way();
    }
}

impl Tracer {
    /// Returns whether kernels are traced from now on. The program must have a context on a GPU.
    pub fn resume(&self, probe: &Probe) -> bool {
        if KERNELS.is_on() && !self.is_tracing.load(SeqCst) {
            assert_unlocked();
            let mut session = lock(&self.session);
            if KERNELS.is_on()
                && let Err(failure) = self.start(probe, &mut session)
            {
                KERNELS.stand_down(&failure);
                self.end(probe, &mut session, Duration::ZERO);
            }
        }
        self.is_tracing.load(SeqCst)
    }

    fn start(&self, probe: &Probe, session: &mut Option<Session>) -> Result<(), Failure> {
        let session = match session {
            Some(session) => session,
            None => session.insert(Session {
                subscription: Subscription::new::<Self>()?,
                names: HashMap::default(),
                epoch: None,
            }),
        };
        let epoch = probe.recorder.write(|writer| writer.epoch());
        if mem::replace(&mut session.epoch, epoch) != epoch {
            session.subscription.flush(true)?;
            lock(&self.ran).clear();
            *lock(&self.launches) = Launches::default();
        }
        session.subscription.switch(true)?;
        self.is_tracing.store(true, SeqCst);
        Ok(())
    }

    /// The op that made these launches has ended.
    pub fn claim(&self, correlations: &mut Vec<u32>, by: LaunchedBy) {
        lock(&self.launches).claim(correlations.drain(..), by);
    }

    /// Writes the kernels that have run. Between windows it also switches the tracing off.
    pub fn collect(&self, probe: &Probe) {
        let mut held = lock(&self.session);
        let Some(session) = &mut *held else { return };
        let mut outcome = Ok(());
        // An op that begins a window now finds the flag down, and waits for the lock.
        if !probe.is_capturing() && self.is_tracing.swap(false, SeqCst) {
            outcome = session.subscription.switch(false);
        }
        if let Err(failure) = outcome.and_then(|()| self.write(probe, session, false)) {
            KERNELS.stand_down(&failure);
        }
        if !KERNELS.is_on() {
            self.end(probe, &mut held, Duration::ZERO);
        }
    }

    /// Gives CUPTI up for good, after waiting up to `patience` for the kernels that are still queued.
    pub fn finish(&self, probe: &Probe, patience: Duration) {
        self.end(probe, &mut lock(&self.session), patience);
    }

    fn end(&self, probe: &Probe, session: &mut Option<Session>, patience: Duration) {
        let Some(mut session) = session.take() else { return };
        // The flag stays up if the process is ending, so that no other thread's op starts again.
        self.is_tracing.store(KERNELS.is_on(), SeqCst);
        let (_, started) = (session.subscription.switch(false), Instant::now());
        while self.write(probe, &mut session, false).is_ok()
            && !session.subscription.is_drained()
            && started.elapsed() < patience
        {
            std::thread::sleep(started.elapsed() / 8);
        }
        let _ = self.write(probe, &mut session, true);
    }

    fn write(&self, probe: &Probe, session: &mut Session, is_forced: bool) -> Result<(), Failure> {
        let mut has_lost = session.subscription.flush(is_forced)? > 0;
        has_lost |= self.has_overflowed.swap(false, SeqCst);
        let (ran, (now_ns, now)) =
            (mem::take(&mut *lock(&self.ran)), session.subscription.clocks()?);
        if session.names.len() >= MAX_RECORDS {
            session.names.clear();
        }
        let mut timed = Vec::new();
        for Activity { work, correlation, device, stream, start_ns, end_ns } in ran {
            let age = Duration::from_nanos(now_ns.saturating_sub(start_ns));
            let Some(start) = now.checked_sub(age).filter(|_| 0 < start_ns && start_ns <= end_ns)
            else {
                has_lost = true;
                continue;
            };
            let (name, kind) = session.names.entry(work).or_insert_with_key(describe).clone();
            let (start, duration_ns) = (probe.recorder.timestamp(start), end_ns - start_ns);
            let unplaced = Kernel::new(NameId::default(), kind, KernelTiming::Traced);
            timed.push((
                correlation,
                name,
                Kernel { device, stream, start, duration_ns, ..unplaced },
            ));
        }
        let ready = {
            let mut launches = lock(&self.launches);
            timed.into_iter().for_each(|(id, name, kernel)| launches.ran(id, name, kernel));
            launches.take_ready()
        };
        if has_lost || !ready.is_empty() {
            probe.write_between_windows(|_, sink| {
                if Some(sink.epoch()) != session.epoch {
                    return;
                }
                if has_lost {
                    sink.push(Event::Mark {
                        thread: ThreadId::default(),
                        stack: None,
                        kind: MarkKind::KernelsLost,
                    });
                    sink.blind_spot(LOST);
                }
                ready.into_iter().for_each(|event| sink.push(event));
            });
        }
        Ok(())
    }
}

fn describe(work: &Work) -> (Name, KernelKind) {
    let name = work.name();
    let kind = match work {
        Work::Kernel(_) => kernels::kind(&name),
        Work::Copy(_) => KernelKind::Copy,
        Work::Fill => KernelKind::Fill,
    };
    (Name::Other(name.into()), kind)
}

impl cupti::Client for Tracer {
    fn launching(correlation: u32, is_replay: bool) {
        let Some(probe) = PROBE.get().filter(|_| LAST_LAUNCH.replace(correlation) != correlation)
        else {
            return;
        };
        let mut by = LaunchedBy::Unrecorded;
        if probe.is_capturing() {
            even_while_compiling(probe, |thread| {
                by = launcher(probe, thread, correlation, is_replay);
            });
        }
        lock(&probe.gpus.tracer.launches).begin(correlation, by, probe.recorder.now());
    }

    fn launched(correlation: u32) {
        if let Some(probe) = PROBE.get() {
            lock(&probe.gpus.tracer.launches).end(correlation, probe.recorder.now());
        }
    }

    fn ran(mut activities: Vec<Activity>) {
        let Some(probe) = PROBE.get() else { return };
        let mut ran = lock(&probe.gpus.tracer.ran);
        if ran.len() < MAX_RECORDS {
            ran.append(&mut activities);
        } else {
            probe.gpus.tracer.has_overflowed.store(true, SeqCst);
        }
    }

    fn make_way() {
        KERNELS.stand_down(&"the program's own profiler has taken CUPTI");
        if let Some(probe) = PROBE.get() {
            probe.gpus.tracer.finish(probe, Duration::ZERO);
        }
    }
}

fn launcher(probe: &Probe, thread: &mut Thread, correlation: u32, is_replay: bool) -> LaunchedBy {
    let Thread { context, ops, ranges, compiling, .. } = thread;
    if ops.is_captured() {
        context.launches.push(correlation);
        return LaunchedBy::OpenOp;
    }
    let (name, region) = match ranges.region() {
        _ if compiling.is_some() => ("(compiling)", None),
        Some(region) => (kernels::REGION, Some(region.stack)),
        None if is_replay => (kernels::REPLAY, None),
        None => (kernels::OUTSIDE_OPS, None),
    };
    let stack =
        region.or_else(|| context.look_aside(probe).stack()).or_else(|| ranges.forward()?.stack);
    let functions = &probe.host.torch.functions;
    let phase = ranges.phase(functions.backward_pass().is_some(), functions.modes().grad);
    LaunchedBy::Code(Caller { name, stack, phase })
}
