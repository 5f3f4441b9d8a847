//! The probe's life: it is installed once, and starts anew at the first op of each process.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use dltop_record::{Config, Recorder, Writer};
use dltop_trace::{NameId, Role, Sees};

use crate::confirm::Confirmer;
use crate::lineage::Lineage;
use crate::python::{Description, Python};
use crate::schema::{OpName, Schemas};
use crate::stacks::{Folders, Stacks};
use crate::steps::Steps;
use crate::torch::Torch;
use crate::{Failure, callbacks, heap};

/// What is known of the program's torch and Python. A forked child inherits it.
pub struct Host {
    framework: String,
    pub python: Python,
    pub torch: Torch,
    pub schemas: Schemas,
    pub folders: Folders,
    callbacks: OnceLock<Vec<u64>>,
    sees_allocations: AtomicBool,
}

/// The recording of one process.
pub struct Probe {
    pub host: &'static Host,
    pub recorder: Recorder,
    pub blocks: Mutex<heap::Blocks>,
    state: Mutex<State>,
}

/// What all threads share. It is locked only while the recorder's writer is.
pub struct State {
    pub epoch: u64,
    pub stacks: Stacks,
    pub lineage: Lineage,
    pub confirmer: Confirmer,
    pub steps: Steps,
    built_in_names: Vec<Option<NameId>>,
}

static HOST: OnceLock<Host> = OnceLock::new();
/// Null until this process's first op. A probe is never freed.
static PROBE: AtomicPtr<Probe> = AtomicPtr::new(ptr::null_mut());
static STARTING: AtomicBool = AtomicBool::new(false);

impl Host {
    pub fn new(
        framework: String,
        python: Python,
        torch: Torch,
        schemas: Schemas,
        folders: Folders,
    ) -> Self {
        let (callbacks, sees_allocations) = Default::default();
        Self { framework, python, torch, schemas, folders, callbacks, sees_allocations }
    }

    fn switch(&self, on: bool) {
        for &handle in self.callbacks.get().into_iter().flatten() {
            self.torch.functions.switch(handle, on);
        }
    }
}

pub fn install(host: Host) -> Result<(), Failure> {
    HOST.set(host).map_err(|_| "the probe is installed already")?;
    let host = self::host().ok_or("the probe was not installed")?;
    // The parent's locks may be held and its threads are gone, so a child leaves all of that be.
    extern "C" fn forget_the_parent() {
        PROBE.store(ptr::null_mut(), Ordering::Release);
        STARTING.store(false, Ordering::Release);
    }
    // SAFETY: the handler only stores to atomics, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(forget_the_parent)) };
    host.sees_allocations.store(heap::watch(host), Ordering::Relaxed);
    host.callbacks
        .get_or_init(|| callbacks::all().map(|each| host.torch.functions.add(each)).into());
    Ok(())
}

pub fn host() -> Option<&'static Host> {
    HOST.get()
}

/// This process's probe, if it has started.
pub fn started() -> Option<&'static Probe> {
    // SAFETY: the pointer is null, or comes from a box that was leaked.
    unsafe { PROBE.load(Ordering::Acquire).as_ref() }
}

/// This process's probe, which the first caller starts. Others wait for that, or their ops would
/// write to tensors unseen.
pub fn start() -> Option<&'static Probe> {
    if started().is_none() && !STARTING.swap(true, Ordering::AcqRel) {
        PROBE.store(Box::into_raw(Box::new(Probe::new(host()?))), Ordering::Release);
    }
    for _ in 0..1000 {
        if started().is_some() {
            break;
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    started()
}

/// Ends the last step and the recording, as the process is about to end.
pub fn finish() {
    if let Some(probe) = started() {
        probe.write(|state, writer| state.steps.end(writer));
        probe.recorder.finish();
    }
}

impl Probe {
    fn new(host: &'static Host) -> Self {
        let mut sees = Sees::IDENTITY | Sees::WHOLE_STACKS;
        sees.set(Sees::ALLOCATIONS, host.sees_allocations.load(Ordering::Relaxed));
        let mut config = Config::new(host.framework.clone(), sees);
        let mut frames = Vec::new();
        host.python.frames(&mut frames);
        if frames.iter().any(|frame| is_worker_loop(&host.python.describe(frame))) {
            config.role = Role::Worker;
        }
        let marks_steps = config.role == Role::Main;
        config.on_switch = Some(Box::new(|on| host.switch(on)));
        let recorder = Recorder::start(config);
        recorder.finish_at_exit();
        if !recorder.is_recording() {
            host.switch(false);
        }
        let state = State {
            epoch: u64::from(recorder.is_recording()),
            stacks: Stacks::new(host),
            lineage: Lineage::default(),
            confirmer: Confirmer::default(),
            steps: Steps::new(marks_steps),
            built_in_names: Vec::new(),
        };
        Self { host, recorder, blocks: Mutex::default(), state: Mutex::new(state) }
    }

    /// Runs `body` with the shared state and the writer, if somebody watches.
    pub fn write<T>(&self, body: impl FnOnce(&mut State, &mut Writer) -> T) -> Option<T> {
        self.recorder.write(|writer| {
            let mut state = lock(&self.state);
            if state.epoch != writer.epoch() {
                state.epoch = writer.epoch();
                state.lineage.forget_all();
                state.steps.rejoin();
            }
            body(&mut state, writer)
        })
    }
}

impl State {
    pub fn name(&mut self, writer: &mut Writer, name: &OpName) -> NameId {
        match name {
            OpName::Other(text) => writer.name(&String::from_utf8_lossy(text)),
            &OpName::BuiltIn(number, text) => {
                if self.built_in_names.len() <= number {
                    self.built_in_names.resize(number + 1, None);
                }
                *self.built_in_names[number]
                    .get_or_insert_with(|| writer.name(&String::from_utf8_lossy(text)))
            }
        }
    }
}

/// The loops of processes that serve another, which may kill them once it has what it needs.
fn is_worker_loop(frame: &Description) -> bool {
    let loops = [
        ("/data/_utils/worker.py", "_worker_loop"),
        ("/multiprocessing/pool.py", "worker"),
        ("/concurrent/futures/process.py", "_process_worker"),
    ];
    loops.iter().any(|(file, function)| frame.function == *function && frame.file.ends_with(file))
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
