//! The probe's life: it is installed once, and starts anew at the first op of each process.

use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use dltop_record::{Config, Recorder, Writer};
use dltop_trace::{Home, Owner, Role, Sees};

use crate::extensions::Extensions;
use crate::hooks::Watched;
use crate::python::{Frame, Python};
use crate::schema::Schemas;
use crate::sources::Sources;
use crate::stacks::{self, Folders};
use crate::state::State;
use crate::switchboard::{Mode, Switchboard};
use crate::torch::{CallbackLock, Torch};
use crate::unrecorded::Unrecorded;
use crate::{Failure, fork, gpu, heap, workers};

/// What is known of the program's torch and Python. A forked child inherits it.
pub struct Host {
    framework: String,
    pub python: Python,
    pub torch: Torch,
    pub schemas: Schemas,
    pub folders: Folders,
    pub sources: Sources,
    pub callback_lock: CallbackLock,
    /// It is locked only while the recorder's writer is.
    extensions: Mutex<Extensions>,
    watched: Watched,
    pub switchboard: Switchboard,
    sees_allocations: AtomicBool,
}

/// The recording of one process.
pub struct Probe {
    pub host: &'static Host,
    pub role: Role,
    pub recorder: Recorder,
    pub blocks: Mutex<heap::Blocks>,
    pub unrecorded: Unrecorded,
    state: Mutex<State>,
}

/// Locked while the probe or a recorder starts.
pub struct Setup {
    /// Whether this process has tried to start its probe.
    has_tried: bool,
}

static HOST: OnceLock<Host> = OnceLock::new();
/// Null until this process's first op. A probe is never freed.
static PROBE: AtomicPtr<Probe> = AtomicPtr::new(ptr::null_mut());
static SETUP: Mutex<Setup> = Mutex::new(Setup { has_tried: false });
/// The folder of the dltop that brought the probe into a program under way.
pub static ATTACHED_FROM: OnceLock<PathBuf> = OnceLock::new();

impl Host {
    pub fn new(
        framework: String,
        python: Python,
        torch: Torch,
        schemas: Schemas,
        folders: Folders,
        watched: Watched,
        sources: Sources,
    ) -> Result<Self, Failure> {
        Ok(Self {
            callback_lock: CallbackLock::find(&format!("{}/lib", folders.torch))?,
            framework,
            python,
            torch,
            schemas,
            folders,
            sources,
            watched,
            extensions: Mutex::default(),
            switchboard: Switchboard::default(),
            sees_allocations: AtomicBool::default(),
        })
    }

    pub fn switch(&self, mode: Mode) {
        self.switchboard.switch(&self.torch.functions, mode);
    }

    pub fn is(&self, mode: Mode) -> bool {
        self.switchboard.is(mode)
    }

    /// Whether a C++ extension may read or write tensors unseen.
    pub fn has_extensions(&self) -> bool {
        lock(&self.extensions).any(&self.folders.torch)
    }

    pub fn sees_allocations(&self) -> bool {
        self.sees_allocations.load(Ordering::Relaxed)
    }

    /// A launcher's script is far out on the stack of any file that the launcher opens.
    fn is_near_own_code(&self) -> bool {
        let is_own = |frame: &Frame| {
            stacks::owner(&self.python.describe(frame).file, &self.folders) == Owner::User
        };
        self.frames().iter().rev().take(4).any(is_own)
    }

    /// The calling thread's frames, outermost first.
    pub fn frames(&self) -> Vec<Frame> {
        let mut frames = Vec::new();
        self.python.frames(&mut frames);
        frames
    }
}

impl Setup {
    /// A forked child has none of its parent's threads, so it starts a probe of its own.
    pub fn forget_the_parent(&mut self) {
        PROBE.store(ptr::null_mut(), Ordering::Release);
        self.has_tried = false;
    }
}

pub fn lock_setup() -> MutexGuard<'static, Setup> {
    lock(&SETUP)
}

pub fn install(host: Host) -> Result<(), Failure> {
    if HOST.get().is_some() {
        return Err("the probe is installed already".to_owned());
    }
    fork::install_handlers();
    let _setup = lock_setup();
    let host = HOST.get_or_init(|| host);
    host.sees_allocations.store(heap::watch(host), Ordering::Relaxed);
    gpu::install(&format!("{}/lib", host.folders.torch), host.sees_allocations());
    // It captures, unless another thread has started the probe by now and found nobody watching.
    host.switchboard.follow_mode(&host.torch.functions);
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
    let host = host().filter(|host| started().is_some() || !workers::is_preparing_a_child(host))?;
    let mut setup = lock_setup();
    if !std::mem::replace(&mut setup.has_tried, true) {
        PROBE.store(Box::into_raw(Box::new(Probe::new(host))), Ordering::Release);
    }
    started()
}

/// Starts the probe ahead of the first op, if a worker or the user's own code is opening a file.
pub fn start_for_a_file() {
    if started().is_none()
        && host().is_some_and(|host| {
            host.is(Mode::Capturing)
                && !host.python.is_importing(&host.frames())
                && (host.is_near_own_code() || workers::role(host).is_worker())
        })
    {
        start();
    }
}

/// A child that was forked between two of its parent's windows has its own first window.
pub fn forked() {
    if let Some(host) = host().filter(|host| host.is(Mode::Idle) || host.is(Mode::Aside)) {
        host.switch(Mode::Capturing);
    }
}

/// Ends the last step and the recording, as the process is about to end.
pub fn finish() {
    if let Some(probe) = started() {
        probe.write_between_windows(|state, writer| state.end(probe, writer));
        probe.recorder.finish();
    }
}

/// How a recorder starts in this process.
pub fn config(framework: String, sees: Sees) -> Config {
    let mut config = Config::new(framework, sees);
    config.home = ATTACHED_FROM.get().and_then(|folder| Home::at(folder).ok());
    config
}

impl Probe {
    fn new(host: &'static Host) -> Self {
        let mut sees = Sees::IDENTITY | Sees::WHOLE_STACKS;
        sees.set(Sees::ALLOCATIONS, host.sees_allocations());
        sees.set(Sees::KERNELS, gpu::may_time());
        sees.set(Sees::EVERY_READ, host.watched.reads);
        let mut config = config(host.framework.clone(), sees);
        let role = workers::role(host);
        config.role = role;
        config.on_switch =
            Some(Box::new(|on| host.switch(if on { Mode::Capturing } else { Mode::Off })));
        config.on_debug = Some(Box::new(|is_debugging| {
            if let Some(probe) = started().filter(|_| is_debugging) {
                probe
                    .write_between_windows(|state, writer| state.open_window(probe, writer, false));
            }
        }));
        let recorder = Recorder::start(config);
        if !recorder.is_recording() {
            host.switch(Mode::Off);
            // A viewer may have come in between.
            if recorder.is_recording() {
                host.switch(Mode::Capturing);
            }
        }
        recorder.finish_at_exit();
        let unseen = [
            (
                host.sees_allocations(),
                "Torch's allocator is not watched, so memory is not counted.",
            ),
            (
                host.watched.reads,
                "Reads from outside torch cannot be seen here, so no dead result is looked for.",
            ),
            (host.watched.files, "Files cannot be watched here, so no repeated load is found."),
            (
                host.watched.modules,
                "Modules cannot be named by their attributes here, so they go by their classes.",
            ),
        ];
        unseen
            .iter()
            .filter(|(is_seen, _)| !is_seen)
            .for_each(|(_, sentence)| recorder.blind_spot(sentence));
        let state = State::new(host, u64::from(recorder.is_recording()), role != Role::Worker);
        Self {
            host,
            role,
            recorder,
            blocks: Mutex::default(),
            unrecorded: Unrecorded::default(),
            state: Mutex::new(state),
        }
    }

    /// Whether somebody watches, and this is no pause between windows.
    pub fn is_capturing(&self) -> bool {
        self.host.is(Mode::Capturing) && self.recorder.is_recording()
    }

    /// Runs `body` with the shared state and the writer, while capturing.
    pub fn write<T>(&self, body: impl FnOnce(&mut State, &mut Writer) -> T) -> Option<T> {
        self.write_between_windows(|state, writer| {
            self.is_capturing().then(|| body(state, writer))
        })?
    }

    /// The same, whenever somebody watches.
    pub fn write_between_windows<T>(
        &self,
        body: impl FnOnce(&mut State, &mut Writer) -> T,
    ) -> Option<T> {
        self.recorder.write(|writer| {
            let mut state = lock(&self.state);
            if state.follow_epoch(writer.epoch()) {
                lock(&self.blocks).forget_all();
                self.unrecorded.clear();
            }
            body(&mut state, writer)
        })
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
