//! The recording of one process, and the lock around what its threads share.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;

use dltop_pytorch_core::{self as core, Control, NamedStep, Now, Steps, Viewers};
use dltop_record::{Recorder, thread_id};
use dltop_trace::Role;

use super::anchors::Anchors;
use super::blocks::Blocks;
use super::census::Census;
use super::collectives::Collectives;
use super::compiler::Compiler;
use super::encoder::{Encoder, Tables};
use super::gpu::Gpus;
use super::host::Host;
use super::lock::lock;
use super::modules::Modules;
use super::resident::Meter;
use super::sampler::{self, Sampler};
use super::stacks::Stacks;
use super::switchboard::Mode;
use super::test_runner;
use super::training::Training;
use crate::sys::WeakStorage;
use crate::sys::os::Leaked;

pub type State = core::State<WeakStorage>;

/// Empty until this process's first op, and again in a forked child.
pub static PROBE: Leaked<Probe> = Leaked::empty();

pub struct Probe {
    pub host: &'static Host,
    pub role: Role,
    pub recorder: Recorder,
    pub stacks: Stacks,
    pub modules: Modules,
    pub compiler: Compiler,
    pub collectives: Collectives,
    pub blocks: Blocks,
    pub census: Census,
    pub training: Training,
    pub meter: Meter,
    pub gpus: Gpus,
    pub anchors: Anchors,
    pub sampler: Sampler,
    pub is_sampling_stacks: bool,
    /// Locked only while the recorder's writer is. Together they are "the probe's lock".
    shared: Mutex<Shared>,
}

struct Shared {
    /// The recording that `state` has been following.
    epoch: u64,
    state: State,
    tables: Tables,
}

impl Probe {
    pub fn new(host: &'static Host, role: Role, recorder: Recorder) -> Self {
        let finds_steps = role != Role::Worker;
        let named = recorder.write(|writer| writer.named_step().and_then(NamedStep::parse));
        let mut steps = Steps::new(finds_steps, named.flatten(), false);
        steps.begin_test_phase(test_runner::phase(), recorder.now());
        let state = State::new(steps);
        let epoch = u64::from(recorder.is_recording());
        Self {
            host,
            role,
            recorder,
            stacks: Stacks::new(&host.sources, finds_steps),
            modules: Modules::default(),
            compiler: Compiler::default(),
            collectives: Collectives::default(),
            blocks: Blocks::default(),
            census: Census::default(),
            training: Training::default(),
            meter: Meter::default(),
            gpus: Gpus::default(),
            anchors: Anchors::default(),
            sampler: Sampler::default(),
            is_sampling_stacks: sampler::is_possible(),
            shared: Mutex::new(Shared { epoch, state, tables: Tables::default() }),
        }
    }

    pub fn now(&self) -> Now {
        Now { thread: thread_id(), time: self.recorder.now() }
    }

    /// Whether somebody watches, and this is no pause between windows.
    pub fn is_capturing(&self) -> bool {
        self.host.switchboard.is(Mode::Capturing) && self.recorder.is_recording()
    }

    /// Runs `body` under the probe's lock, while capturing. Every thread's ops wait for it, so it
    /// must not read a file, hash a tensor, wait for a device or call Python.
    pub fn write<T>(&self, body: impl FnOnce(&mut State, &mut Encoder<'_>) -> T) -> Option<T> {
        self.write_between_windows(|state, sink| self.is_capturing().then(|| body(state, sink)))?
    }

    /// The same, whenever somebody watches.
    pub fn write_between_windows<T>(
        &self,
        body: impl FnOnce(&mut State, &mut Encoder<'_>) -> T,
    ) -> Option<T> {
        self.recorder.write(|writer| {
            let Shared { epoch, state, tables } = &mut *lock(&self.shared);
            if *epoch != writer.epoch() {
                *epoch = writer.epoch();
                self.begin_recording(state, writer.named_step());
            }
            body(state, &mut Encoder::new(writer, tables))
        })
    }

    #[cold]
    fn begin_recording(&self, state: &mut State, named_step: Option<&str>) {
        state.begin_recording(named_step.and_then(NamedStep::parse));
        self.census.begin_late_recording();
        self.meter.begin_recording();
    }

    /// Runs `body`. A panic in it ends the recording, and never reaches torch.
    pub fn guarded(&self, body: impl FnOnce()) {
        if panic::catch_unwind(AssertUnwindSafe(body)).is_err() {
            self.recorder.give_up("an internal error");
        }
    }
}

impl Control for Probe {
    fn viewers(&self) -> Viewers {
        Viewers {
            joined: self.recorder.viewers_joined(),
            allow_sampling: self.recorder.may_sample(),
        }
    }

    fn allocated_bytes(&self) -> u64 {
        self.blocks.live_bytes()
    }

    fn capture(&self, is_on: bool) {
        self.census.look_again();
        self.census.set_updating(false);
        self.host.switchboard.switch(if is_on { Mode::Capturing } else { Mode::Paused });
    }
}
