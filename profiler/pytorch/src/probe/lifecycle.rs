//! Starts the recording at the first op of each process, and ends it with the process.

use std::mem;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock};

use dltop_pytorch_core::{NamedStep, Sink};
use dltop_record::{Config, Recorder};
use dltop_trace::{Capabilities, Home, Owner, Role};

use super::host::{HOST, Host};
use super::lock::lock;
use super::process::{PROBE, Probe};
use super::switchboard::Mode;
use super::{collectives, gpu, sampler, training, workers};

/// Locked while the probe is installed or started.
pub struct Setup {
    /// Whether this process has tried to start its probe.
    has_tried: bool,
}

static SETUP: Mutex<Setup> = Mutex::new(Setup { has_tried: false });
/// The folder of the dltop that loaded the probe into a running program.
pub static ATTACHED_FROM: OnceLock<PathBuf> = OnceLock::new();

impl Setup {
    pub fn lock() -> MutexGuard<'static, Self> {
        lock(&SETUP)
    }

    /// A forked child has none of its parent's threads, so it starts a probe of its own.
    pub fn forget_the_parent(&mut self) {
        PROBE.clear();
        self.has_tried = false;
    }
}

/// This process's probe, which the first caller starts. Others wait for that, or their ops would
/// write to tensors unseen.
pub fn start() -> Option<&'static Probe> {
    let host = HOST.get()?;
    if PROBE.get().is_none() && host.with_frames(workers::is_preparing_a_child) {
        return None;
    }
    let mut setup = Setup::lock();
    if !mem::replace(&mut setup.has_tried, true) {
        PROBE.set(new_probe(host));
        sampler::start();
    }
    PROBE.get()
}

/// Starts the probe before the first op, if a worker or the user's own code is opening a file.
pub fn start_for_a_file(host: &Host) {
    if PROBE.get().is_some() || !host.switchboard.is(Mode::Capturing) {
        return;
    }
    let is_wanted = host.with_frames(|frames| {
        // A launcher's script is far out on the stack of any file that the launcher opens.
        let mut nearest = frames.descriptions().take(4);
        nearest.any(|frame| host.sources.owner(&frame.file) == Owner::User)
            || workers::role(frames).is_worker()
    });
    if is_wanted {
        start();
    }
}

/// Starts the probe before the first op, if a loader's worker is setting itself up. It may hang before any.
pub fn start_for_a_worker(host: &Host) {
    if PROBE.get().is_none()
        && host.switchboard.is(Mode::Capturing)
        && host.with_frames(workers::role) == Role::Worker
    {
        start();
    }
}

/// Ends the last step and the recording, as the process is about to end.
pub fn finish() {
    let Some(probe) = PROBE.get() else { return };
    if probe.recorder.is_recording() {
        let has_extensions = probe.host.extensions.any();
        probe.meter.now(probe);
        training::finish(probe);
        // The dead handles stay in the state: dropping them could need the GIL.
        probe.write_between_windows(|state, sink| {
            let now = probe.now();
            state.steps.begin_test_phase(None, now.time);
            state.steps.leave_all(now.time);
            if let Some(NamedStep { file, line }) = state.steps.missed_named_step() {
                sink.blind_spot(&format!(
                    "No step was found: no op ran in a loop or a function at {file}:{line}."
                ));
            }
            state.mark_steps(sink, probe, has_extensions, now);
        });
    }
    probe.gpus.monitor.finish(probe);
    probe.recorder.finish();
}

/// Says why nothing is recorded, to the user and in the trace, so that no check passes on it.
pub fn stand_down(framework: String, reason: &str) {
    let reason = format!("{framework} cannot be watched: {reason}");
    let recorder = Recorder::start(config(framework, Capabilities::empty()));
    recorder.give_up(&reason);
    // A dltop that is attaching learns the reason from the socket.
    if ATTACHED_FROM.get().is_some() {
        recorder.finish_at_exit();
    } else {
        recorder.finish();
    }
}

fn config(framework: String, capabilities: Capabilities) -> Config {
    let mut config = Config::new(framework, capabilities);
    config.home = ATTACHED_FROM.get().and_then(|folder| Home::at(folder).ok());
    config
}

fn new_probe(host: &'static Host) -> Probe {
    let mut capabilities = Capabilities::IDENTITY | Capabilities::WHOLE_STACKS;
    capabilities.set(Capabilities::ALLOCATIONS, host.sees_allocations);
    capabilities.set(Capabilities::COMPILATIONS, host.sees_compilations);
    capabilities.insert(Capabilities::CONTENT);
    capabilities.set(Capabilities::TRAINING, host.watched.training);
    capabilities.set(Capabilities::HOLDINGS, host.sees_allocations);
    capabilities.set(Capabilities::KERNELS, gpu::may_time());
    capabilities.set(Capabilities::EVERY_READ, host.watched.reads);
    capabilities.set(Capabilities::COLLECTIVES, host.sees_collectives);
    capabilities.set(Capabilities::SAMPLES | Capabilities::STALLS, sampler::is_possible());
    let mut config = config(host.framework.clone(), capabilities);
    let (role, switchboard) = (host.with_frames(workers::role), &host.switchboard);
    config.role = role;
    config.revise = collectives::revise;
    config.on_switch = Some(Box::new(|is_on| {
        switchboard.switch(if is_on { Mode::Capturing } else { Mode::Off });
        // As the next recording begins, its first blocks may be in the table already.
        if !is_on && let Some(probe) = PROBE.get() {
            probe.blocks.forget_all();
        }
        sampler::start();
    }));
    config.on_debug = Some(Box::new(|is_debugging| {
        if is_debugging && let Some(probe) = PROBE.get() {
            probe.write_between_windows(|state, sink| {
                state.resume(sink, probe, probe.recorder.now());
            });
        }
    }));
    config.on_flush = Some(Box::new(|| {
        if let Some(probe) = PROBE.get() {
            probe.guarded(|| probe.anchors.check_all(probe));
            probe.guarded(|| probe.meter.by_the_clock(probe));
            sampler::start();
        }
    }));
    let recorder = Recorder::start(config);
    if !recorder.is_recording() {
        switchboard.switch(Mode::Off);
        // A viewer may have joined in between.
        if recorder.is_recording() {
            switchboard.switch(Mode::Capturing);
        }
    }
    recorder.finish_at_exit();
    for (is_seen, sentence) in [
        (host.sees_allocations, "Torch's allocator is not watched, so memory is not counted."),
        (
            host.watched.reads,
            "Reads from outside torch cannot be seen here, so no dead result is looked for.",
        ),
        (host.sees_collectives, "The calls of torch.distributed cannot be seen here."),
        (host.sees_compilations, "The compilations of torch.compile cannot be seen here."),
        (
            sampler::is_possible(),
            "Python's stacks are not sampled, so the time between ops has no lines, and no hang is found.",
        ),
        (host.watched.files, "Files cannot be watched here, so no repeated load is found."),
        (
            host.watched.modules,
            "Modules cannot be named by their attributes here, so they go by their classes.",
        ),
    ] {
        if !is_seen {
            recorder.blind_spot(sentence);
        }
    }
    Probe::new(host, role, recorder)
}
