//! Starts and stops the recording as watchers come and go.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, OnceLock, mpsc};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, io, process};

use dltop_trace::control::STEP_VARIABLE;
use dltop_trace::spool::{self, Spool};
use dltop_trace::{End, Group, Home, Process, Timestamp};

use crate::clock::Clock;
use crate::debug::Debugger;
use crate::session::{Session, Watcher};
use crate::spooler::Spooler;
use crate::{Config, Limits, Writer, config, lock, server, threads, warn};

/// How stale a viewer's picture may be, and how much a kill can lose.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

/// How long an ending program waits for a disk that does not answer.
const FINISH_TIMEOUT: Duration = Duration::from_secs(10);

thread_local! {
    /// Whether this thread is inside [`Recorder::write`].
    static IS_WRITING: Cell<bool> = const { Cell::new(false) };
}

/// Whether the calling thread is inside [`Recorder::write`], and so holds the writer's lock.
pub fn is_writing() -> bool {
    IS_WRITING.get()
}

/// A thread's time inside [`Recorder::write`].
struct Turn<'a>(MutexGuard<'a, Writer>);

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        IS_WRITING.set(false);
    }
}

/// A handle to the recorder of this process. None of its methods fails or panics: a failure ends
/// the recording with one message.
#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    process: Process,
    revise: fn(&mut Process),
    clock: Clock,
    debugger: Debugger,
    limits: Limits,
    home: io::Result<Home>,
    socket: OnceLock<PathBuf>,
    on_switch: Option<Box<dyn Fn(bool) + Send + Sync>>,
    on_flush: Option<Box<dyn Fn() + Send + Sync>>,
    /// The step that the dltop which started the program has named.
    default_step: Option<String>,
    recording: AtomicBool,
    /// Whether somebody watches, and every watcher accepts sampled windows of steps.
    allows_sampling: AtomicBool,
    viewers_joined: AtomicUsize,
    epoch: AtomicU64,
    /// The program's threads take this lock only, and it is never held during I/O.
    writer: Mutex<Writer>,
    /// Taken before `writer`, where both are.
    session: Mutex<Option<Session>>,
    /// Set once the program ends or the recorder gives up, with the reason in the second case.
    closing: Mutex<Option<Closing>>,
    closing_changed: Condvar,
}

enum Closing {
    Requested(Option<String>),
    Done,
}

impl Recorder {
    /// Opens the control socket, and starts recording at once if dltop started this process.
    pub fn start(config: Config) -> Self {
        let process = Process {
            pid: process::id(),
            rank: config::rank(),
            role: config.role,
            command: env::args_os().map(|word| word.to_string_lossy().into_owned()).collect(),
            framework: config.framework,
            started_unix_ns: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
            capabilities: config.capabilities,
        };
        let spool = config.spool.filter(|folder| spool::is_held(folder));
        let recorder = Self(Arc::new(Shared {
            allows_sampling: AtomicBool::new(false),
            viewers_joined: AtomicUsize::new(0),
            epoch: AtomicU64::new(0),
            writer: Mutex::new(Writer::new(process.clone(), config.revise, config.limits)),
            process,
            revise: config.revise,
            clock: Clock::start(),
            debugger: Debugger::new(spool.is_some(), config.on_debug),
            limits: config.limits,
            home: config.home.map_or_else(Home::open, Ok),
            socket: OnceLock::new(),
            on_switch: config.on_switch,
            on_flush: config.on_flush,
            default_step: env::var(STEP_VARIABLE).ok(),
            recording: AtomicBool::new(false),
            session: Mutex::new(None),
            closing: Mutex::new(None),
            closing_changed: Condvar::new(),
        }));
        if let Some(folder) = spool
            && let Err(error) = recorder.add_watcher(&folder, None, !config.may_sample, None)
        {
            warn(format_args!("cannot record: {error}"));
        }
        let socket = recorder.home().map(|home| home.socket(process::id()));
        match socket.and_then(|path| server::listen(path, recorder.clone())) {
            Ok(path) => drop(recorder.0.socket.set(path)),
            Err(error) => warn(format_args!("this process cannot be attached to: {error}")),
        }
        recorder
    }

    /// Whether somebody watches. It costs one load.
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.0.recording.load(Ordering::Relaxed)
    }

    /// Whether every watcher accepts sampled windows of steps.
    #[inline]
    pub fn may_sample(&self) -> bool {
        self.0.allows_sampling.load(Ordering::Relaxed) && !self.is_debugging()
    }

    /// Counts the viewers that have joined. A new one has seen none of the steps so far.
    #[inline]
    pub fn viewers_joined(&self) -> usize {
        self.0.viewers_joined.load(Ordering::Relaxed)
    }

    /// [`Writer::epoch`], without the writer's lock.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.0.epoch.load(Ordering::Relaxed)
    }

    /// The time, on the trace's clock.
    #[inline]
    pub fn now(&self) -> Timestamp {
        self.0.clock.now()
    }

    /// `instant`, on the trace's clock.
    pub fn timestamp(&self, instant: Instant) -> Timestamp {
        self.0.clock.of_instant(instant)
    }

    /// Runs `body` with the trace's clock stopped, so that its time is in no figure. It does nothing
    /// unless somebody watches.
    pub fn off_the_clock(&self, body: impl FnOnce()) {
        // A forked child may have copied the clock's lock.
        if self.is_recording() {
            self.0.clock.stop();
            body();
            self.0.clock.restart();
        }
    }

    /// A time that ends now and was measured by another clock, less a debugger's pauses in it.
    #[inline]
    pub fn without_pauses(&self, duration_ns: u64) -> u64 {
        self.0.clock.without_pauses(duration_ns)
    }

    /// Runs `body` with the writer, if somebody watches. A panic in it ends the recording, not the
    /// program. A call from inside `body` does nothing, as it would wait for its own lock.
    pub fn write<T>(&self, body: impl FnOnce(&mut Writer) -> T) -> Option<T> {
        let mut turn = self.take_turn()?;
        let result = panic::catch_unwind(AssertUnwindSafe(|| body(&mut turn.0)));
        drop(turn);
        result.inspect_err(|_| self.give_up("an internal error")).ok()
    }

    /// It is not generic, so that all callers share one copy of it in the processor's caches.
    #[inline(never)]
    fn take_turn(&self) -> Option<Turn<'_>> {
        if !self.is_recording() || IS_WRITING.get() {
            return None;
        }
        let mut turn = Turn(lock(&self.0.writer));
        IS_WRITING.set(true);
        // Nothing may follow the end, which another thread may have written while we waited.
        if !self.is_recording() {
            return None;
        }
        turn.0.begin_segment_if_full();
        Some(turn)
    }

    /// Keeps every other thread out of [`Recorder::write`] until the result is dropped. It is
    /// `None` if this thread is in there, which keeps them out already.
    pub fn exclude_writers(&self) -> Option<MutexGuard<'_, Writer>> {
        (!IS_WRITING.get()).then(|| lock(&self.0.writer))
    }

    /// Waits until all that was recorded is in the spool, for a process that may soon be killed.
    pub fn flush_and_wait(&self) {
        // The program's own thread must not write: SIGXFSZ would end it.
        let (recorder, (done, is_done)) = (self.clone(), mpsc::channel());
        let flush = move || {
            recorder.flush_now();
            let _ = done.send(());
        };
        if threads::spawn("dltop-flush", flush).is_ok() {
            let _ = is_done.recv_timeout(FINISH_TIMEOUT);
        }
    }

    /// Names something that cannot be seen, in this recording and in every later one.
    pub fn blind_spot(&self, sentence: &str) {
        lock(&self.0.writer).blind_spot(sentence);
    }

    /// Describes a group of ranks, in this recording and in every later one.
    pub fn define_group(&self, group: Group) {
        lock(&self.0.writer).define(group.into());
    }

    /// Ends the recording for good, and tells the user why. It does not wait.
    #[cold]
    pub fn give_up(&self, reason: &str) {
        self.0.recording.store(false, Ordering::Relaxed);
        let mut closing = lock(&self.0.closing);
        if closing.is_none() {
            warn(format_args!("recording stopped, and the program goes on: {reason}"));
            *closing = Some(Closing::Requested(Some(reason.to_owned())));
            self.0.closing_changed.notify_all();
        }
    }

    /// Stops recording in a forked child, which has none of the recorder's threads, and may have
    /// inherited their locks. It only stores to an atomic.
    pub fn stop_in_child(&self) {
        self.0.recording.store(false, Ordering::Relaxed);
    }

    /// Writes out all that was recorded and removes the socket, for a process about to end.
    pub fn finish(&self) {
        // A forked child has a copy of us, but neither our threads nor a right to our files.
        if process::id() != self.0.process.pid {
            return;
        }
        if let Some(socket) = self.0.socket.get() {
            let _ = fs::remove_file(socket);
        }
        let mut closing = lock(&self.0.closing);
        let must_wait = match *closing {
            None => self.is_recording(),
            Some(Closing::Requested(_)) => self.0.session.try_lock().map_or(true, |s| s.is_some()),
            Some(Closing::Done) => false,
        };
        closing.get_or_insert(Closing::Requested(None));
        self.0.closing_changed.notify_all();
        if must_wait {
            let pending = |closing: &mut Option<Closing>| !matches!(closing, Some(Closing::Done));
            drop(self.0.closing_changed.wait_timeout_while(closing, FINISH_TIMEOUT, pending));
        }
    }

    /// Arranges for [`Recorder::finish`] to run when the process exits.
    pub fn finish_at_exit(&self) {
        static RECORDERS: Mutex<Vec<Recorder>> = Mutex::new(Vec::new());
        static REGISTER: Once = Once::new();
        extern "C" fn finish_all() {
            if let Ok(recorders) = RECORDERS.try_lock() {
                recorders.iter().for_each(Recorder::finish);
            }
        }
        lock(&RECORDERS).push(self.clone());
        // SAFETY: `finish_all` takes no arguments, and its code stays loaded until the exit.
        REGISTER.call_once(|| _ = unsafe { libc::atexit(finish_all) });
    }

    pub(crate) fn process(&self) -> Process {
        let mut process = self.0.process.clone();
        (self.0.revise)(&mut process);
        process
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.0.clock
    }

    #[inline]
    pub(crate) fn debugger(&self) -> &Debugger {
        &self.0.debugger
    }

    /// Writes what is pending without waiting for the spooler's turn. Only for our own threads.
    pub(crate) fn flush_now(&self) {
        if let Some(session) = &mut *lock(&self.0.session) {
            self.flush(session, None);
        }
    }

    /// Starts to record for a viewer, and returns the folder of its spool.
    pub(crate) fn add_viewer(&self, wants_all: bool, step: Option<String>) -> io::Result<PathBuf> {
        // A recording that its last viewer has left ends at the next flush. This one is a new one.
        let is_ending = || lock(&self.0.session).as_ref().is_some_and(|it| it.watchers.is_empty());
        for _ in (0..20).take_while(|_| is_ending()) {
            std::thread::sleep(FLUSH_INTERVAL / 4);
        }
        let spool = Spool::create(self.home()?)?;
        let folder = spool.path().to_owned();
        self.add_watcher(&folder, Some(spool), wants_all, step).map(|()| folder)
    }

    pub(crate) fn remove_viewer(&self, folder: &Path) {
        if let Some(session) = &mut *lock(&self.0.session) {
            session.remove_viewer(folder);
            self.update_sampling(session);
        }
    }

    fn add_watcher(
        &self,
        folder: &Path,
        own_spool: Option<Spool>,
        wants_all: bool,
        step: Option<String>,
    ) -> io::Result<()> {
        let mut slot = lock(&self.0.session);
        match &*lock(&self.0.closing) {
            Some(Closing::Requested(Some(reason))) => return Err(io::Error::other(reason.clone())),
            Some(_) => return Err(io::Error::other("its recorder has stopped")),
            None => {}
        }
        let is_first = slot.is_none();
        if !is_first && step.is_some() && step != lock(&self.0.writer).named_step {
            return Err(io::Error::other("another dltop is recording it, with other steps"));
        }
        if is_first {
            let recorder = self.clone();
            threads::spawn("dltop-spool", move || recorder.spool_until_unwatched())?;
        }
        let mut writer = lock(&self.0.writer);
        if is_first {
            writer.begin_stream(self.0.limits);
            self.0.epoch.store(writer.epoch(), Ordering::Relaxed);
            writer.named_step = step.or_else(|| self.0.default_step.clone());
        } else {
            writer.begin_segment();
        }
        let stream = writer.stream();
        let spooler = Spooler::new(folder, stream.id, stream.segment, self.0.limits.spool_bytes);
        self.0.viewers_joined.fetch_add(usize::from(own_spool.is_some()), Ordering::Relaxed);
        let session = slot.get_or_insert_default();
        session.watchers.push(Watcher { spooler, wants_all, own_spool });
        self.update_sampling(session);
        drop(writer);
        if is_first {
            self.switch(true);
        }
        Ok(())
    }

    fn update_sampling(&self, Session { watchers, .. }: &Session) {
        let allows = !watchers.is_empty() && watchers.iter().all(|watcher| !watcher.wants_all);
        self.0.allows_sampling.store(allows, Ordering::Relaxed);
    }

    fn home(&self) -> io::Result<&Home> {
        self.0.home.as_ref().map_err(|error| io::Error::new(error.kind(), error.to_string()))
    }

    fn switch(&self, on: bool) {
        self.0.recording.store(on, Ordering::Relaxed);
        if let Some(on_switch) = &self.0.on_switch {
            on_switch(on);
        }
    }

    /// The body of the spooler's thread, which lives as long as one recording.
    fn spool_until_unwatched(&self) {
        loop {
            if let Some(on_flush) = &self.0.on_flush {
                on_flush();
            }
            let mut slot = lock(&self.0.session);
            let Some(session) = &mut *slot else { return };
            let closing = match &*lock(&self.0.closing) {
                Some(Closing::Requested(failure)) => Some(failure.clone()),
                _ => None,
            };
            session.remove_absent_launcher();
            self.update_sampling(session);
            self.flush(session, closing.clone());
            if session.watchers.is_empty() || closing.is_some() {
                self.switch(false);
                self.0.debugger.recording_ended();
                *slot = None;
                if let Some(closing) = &mut *lock(&self.0.closing) {
                    *closing = Closing::Done;
                }
                return self.0.closing_changed.notify_all();
            }
            drop(slot);
            let closing = lock(&self.0.closing);
            drop(
                self.0.closing_changed.wait_timeout_while(closing, FLUSH_INTERVAL, |c| c.is_none()),
            );
        }
    }

    /// Writes what is pending; with `end`, also the stream's last record and the failure it names.
    fn flush(&self, session: &mut Session, end: Option<Option<String>>) {
        let (mut writer, is_last) = (lock(&self.0.writer), end.is_some());
        if let Some(failure) = end {
            self.0.recording.store(false, Ordering::Relaxed);
            writer.emit(End { failure, time: self.now() });
        }
        let pending = writer.drain();
        drop(writer);
        if let Err(reason) = session.write(&pending, is_last) {
            self.give_up(&reason);
        }
    }
}
