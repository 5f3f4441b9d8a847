//! What the probe does when the program calls a built-in function that no op shows.

use std::panic;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use dltop_record::Writer;
use dltop_trace::{EscapeKind, Role};

use crate::callbacks::{self, Thread};
use crate::lineage::Tracked;
use crate::peek::Checked;
use crate::probe::{self, Host, Probe};
use crate::python::methods::{Arguments, Convention, Hook, Patcher, Samples};
use crate::python::{Gil, Objects};
use crate::state::State;
use crate::switchboard::Mode;
use crate::{files, modules, workers};

/// Which of the hooks are in place.
#[derive(Clone, Copy, Default)]
pub struct Watched {
    pub reads: bool,
    pub files: bool,
    pub modules: bool,
}

static OBJECTS: OnceLock<Objects> = OnceLock::new();
/// Whether a dual level of forward-mode autograd is open. Torch allows one at a time.
static IS_IN_FORWARD_MODE: AtomicBool = AtomicBool::new(false);

/// Declares a hook, by what it does before the function or by some of its parts.
macro_rules! hook {
    ($name:ident, |$gil:tt, $receiver:tt| $before:expr) => {
        hook!($name, fn before($gil: Gil<'_>, $receiver: usize, _: Arguments) { $before; });
    };
    ($name:ident, |$gil:tt, $receiver:tt, $argument:tt| $before:expr) => {
        hook! {
            $name,
            const CONVENTION: Convention = Convention::Object;
            fn before($gil: Gil<'_>, $receiver: usize, [$argument, ..]: Arguments) { $before; }
        }
    };
    ($name:ident, $($part:tt)*) => {
        struct $name;
        impl Hook for $name {
            fn original() -> &'static AtomicUsize {
                static ORIGINAL: AtomicUsize = AtomicUsize::new(0);
                &ORIGINAL
            }
            $($part)*
        }
    };
}

hook!(Pointer, |gil, tensor| expose(gil, tensor, EscapeKind::Exported));
hook!(ConstPointer, |gil, tensor| on_tensor(gil, tensor, |it, writer| it
    .escape(writer, EscapeKind::Read)));
// A storage is mostly taken to be saved or copied, but its items and its pointer can be written.
hook!(Storage, |gil, tensor| expose(gil, tensor, EscapeKind::Read));
hook!(Dlpack, |gil, _, tensor| expose(gil, tensor, EscapeKind::Exported));
hook!(NewDlpack, |gil, _, tensor| expose(gil, tensor, EscapeKind::Exported));
hook!(Apply, |gil, tensor| overwrite(gil, tensor));
hook!(Map, |gil, tensor| overwrite(gil, tensor));
hook!(Map2, |gil, tensor| overwrite(gil, tensor));
hook!(EnterDualLevel, |_, _| IS_IN_FORWARD_MODE.store(true, Ordering::Relaxed));
hook!(ExitDualLevel, |_, _| IS_IN_FORWARD_MODE.store(false, Ordering::Relaxed));
hook!(Capture, |_, _| watching(|probe, _, _| _ = probe.write(State::note_graph)));
hook!(Replay, |_, _| watching(|probe, _, _| _ = probe.write(State::note_replay)));
// Forked workers leave by `os._exit`, which runs no exit handler.
hook! {
    Exit,
    const CONVENTION: Convention = Convention::Array;
    fn before(gil: Gil<'_>, _: usize, arguments: Arguments) {
        // A call with a wrong argument raises an error, and the program goes on.
        let will_exit = |host: &Host| {
            OBJECTS.get().is_none_or(|it| it.is_one_int(gil, &host.python, arguments, "status"))
        };
        let _ = panic::catch_unwind(|| probe::host().is_some_and(will_exit).then(probe::finish));
    }
}
hook!(Write, |_, _| {
    if let Some(probe) = probe::started().filter(|probe| probe.role == Role::PoolWorker) {
        callbacks::on_thread(probe, |thread| workers::before_a_write(probe, thread));
    }
});
// Every call of a module starts by asking one of these two.
hook!(IsTracing, |gil, _| name_modules(gil));
hook!(TracingState, |gil, _| name_modules(gil));
hook!(Close, |_, file| watching(|probe, thread, _| files::closing(probe, thread, file)));
hook!(
    Open,
    fn initialised(gil: Gil<'_>, file: usize) {
        let _ = panic::catch_unwind(|| {
            if let Some((host, objects)) = probe::host().zip(OBJECTS.get())
                && host.python.is_importing(&host.frames())
            {
                host.sources.note_import(objects.descriptor(gil, file));
            }
            probe::start_for_a_file();
        });
        watching(|probe, thread, objects| {
            files::opened(probe, thread, file, objects.descriptor(gil, file));
        });
    }
);
hook! {
    Backward,
    fn before(_: Gil<'_>, _: usize, _: Arguments) {
        let can_skip = |host: &&Host| host.switchboard.can_skip_backward.load(Ordering::Relaxed);
        if let Some(host) = probe::host().filter(can_skip) {
            host.switchboard.switch_from(&host.torch.functions, Mode::Idle, Mode::Aside);
        }
    }

    fn after() {
        if let Some(host) = probe::host() {
            host.switchboard.switch_from(&host.torch.functions, Mode::Aside, Mode::Idle);
        }
    }
}

/// Puts in place those hooks that pass their checks.
pub fn install(samples: &Samples) -> Watched {
    let Ok(memory) = Checked::open() else { return Watched::default() };
    let patcher = Patcher::new(&memory, samples);
    patcher.function::<Exit>("_exit");
    patcher.function::<Write>("write");
    patcher.function::<EnterDualLevel>("_enter_dual_level");
    patcher.function::<ExitDualLevel>("_exit_dual_level");
    if Objects::checked(&memory, samples).is_none_or(|objects| OBJECTS.set(objects).is_err()) {
        return Watched::default();
    }
    let always = [
        patcher.function::<Pointer>("data_ptr"),
        patcher.function::<Storage>("untyped_storage"),
        patcher.function::<Dlpack>("_to_dlpack"),
        patcher.function::<Apply>("apply_"),
        patcher.function::<Map>("map_"),
        patcher.function::<Map2>("map2_"),
    ];
    let newer = [
        patcher.function::<ConstPointer>("const_data_ptr"),
        patcher.function::<NewDlpack>("_to_dlpack_versioned"),
        patcher.function::<Capture>("capture_begin"),
        patcher.function::<Replay>("replay"),
    ];
    let calls = [
        patcher.function::<IsTracing>("_is_tracing"),
        patcher.function::<TracingState>("_get_tracing_state"),
    ];
    // Without it, sampling only costs more.
    patcher.function::<Backward>("run_backward");
    Watched {
        reads: always == [Some(true); 6] && !newer.contains(&Some(false)),
        files: patcher.function::<Close>("close") == Some(true)
            && patcher.file_initialiser::<Open>(),
        modules: calls.contains(&Some(true)),
    }
}

pub fn is_in_forward_mode() -> bool {
    IS_IN_FORWARD_MODE.load(Ordering::Relaxed)
}

fn watching(body: impl FnOnce(&'static Probe, &mut Thread, &Objects)) {
    if let Some((probe, objects)) =
        probe::started().filter(|probe| probe.is_capturing()).zip(OBJECTS.get())
    {
        callbacks::on_thread(probe, |thread| body(probe, thread, objects));
    }
}

/// Other code is given the tensor's memory, and may write there at any later time.
fn expose(gil: Gil<'_>, object: usize, kind: EscapeKind) {
    on_tensor(gil, object, |tracked, writer| {
        tracked.is_exposed = true;
        tracked.escape(writer, kind);
    });
}

/// A Python function is about to write each element of the tensor, perhaps from other tensors.
fn overwrite(gil: Gil<'_>, object: usize) {
    on_tensor(gil, object, |tracked, writer| {
        tracked.escape(writer, EscapeKind::Overwritten);
        tracked.arrive(writer);
    });
    watching(|probe, _, _| _ = probe.write(State::mark_unseen_reads));
}

/// Runs `body` on what is known of the storage of the tensor `object`.
fn on_tensor(gil: Gil<'_>, object: usize, body: impl FnOnce(&mut Tracked, &mut Writer)) {
    watching(|probe, _, objects| {
        // SAFETY: the object keeps its tensor alive, and its caller keeps the object.
        let tensor = objects
            .tensor(gil, object)
            .and_then(|address| unsafe { probe.host.torch.tensor(address) });
        let Some(storage) = tensor.and_then(|tensor| tensor.storage()) else { return };
        probe.write(|state, writer| body(state.lineage.read(writer, storage), writer));
    });
}

fn name_modules(gil: Gil<'_>) {
    if modules::are_wanted() {
        watching(|probe, thread, objects| {
            let children = |module| objects.children(gil, &probe.host.python, module);
            thread.aside(probe, |state, writer, path| {
                state.stacks.name_modules(writer, path, children);
            });
        });
    }
}
