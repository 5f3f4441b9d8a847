//! What the probe does when the program calls a built-in function that no op shows.

use std::panic;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use dltop_trace::EscapeKind;

use crate::callbacks::{self, Thread};
use crate::peek::Checked;
use crate::probe::{self, Host, Probe};
use crate::python::methods::{Hook, Patcher, Samples};
use crate::python::{Gil, Objects};
use crate::state::State;
use crate::switchboard::Mode;
use crate::{files, modules};

/// Which of the hooks are in place.
#[derive(Clone, Copy, Default)]
pub struct Watched {
    pub reads: bool,
    pub files: bool,
    pub modules: bool,
}

static OBJECTS: OnceLock<Objects> = OnceLock::new();

/// Declares a hook, by what it does before the function or by some of its parts.
macro_rules! hook {
    ($name:ident, |$gil:tt, $receiver:tt| $before:expr) => {
        hook!($name, fn before($gil: Gil<'_>, $receiver: usize, _: usize) { $before; });
    };
    ($name:ident, |$gil:tt, $receiver:tt, $argument:tt| $before:expr) => {
        hook! {
            $name,
            const READS_ARGUMENT: bool = true;
            fn before($gil: Gil<'_>, $receiver: usize, $argument: usize) { $before; }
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

hook!(Pointer, |gil, tensor| escape(gil, tensor, EscapeKind::Exported));
hook!(ConstPointer, |gil, tensor| escape(gil, tensor, EscapeKind::Read));
hook!(Storage, |gil, tensor| escape(gil, tensor, EscapeKind::Read));
hook!(Dlpack, |gil, _, tensor| escape(gil, tensor, EscapeKind::Exported));
hook!(NewDlpack, |gil, _, tensor| escape(gil, tensor, EscapeKind::Exported));
hook!(Capture, |_, _| note_graph());
hook!(Replay, |_, _| note_graph());
// Forked workers leave by `os._exit`, which runs no exit handler.
hook!(Exit, |_, _| _ = panic::catch_unwind(probe::finish));
// Every call of a module starts by asking one of these two.
hook!(IsTracing, |gil, _| name_modules(gil));
hook!(TracingState, |gil, _| name_modules(gil));
hook!(Close, |_, file| watching(|probe, thread, _| files::closing(probe, thread, file)));
hook!(
    Open,
    fn initialised(gil: Gil<'_>, file: usize) {
        let _ = panic::catch_unwind(probe::start_for_a_file);
        watching(|probe, thread, objects| {
            files::opened(probe, thread, file, objects.descriptor(gil, file));
        });
    }
);
hook! {
    Backward,
    fn before(_: Gil<'_>, _: usize, _: usize) {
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
    if Objects::checked(&memory, samples).is_none_or(|objects| OBJECTS.set(objects).is_err()) {
        return Watched::default();
    }
    let always = [
        patcher.function::<Pointer>("data_ptr"),
        patcher.function::<Storage>("untyped_storage"),
        patcher.function::<Dlpack>("_to_dlpack"),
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
        reads: always == [Some(true); 3] && !newer.contains(&Some(false)),
        files: patcher.function::<Close>("close") == Some(true)
            && patcher.file_initialiser::<Open>(),
        modules: calls.contains(&Some(true)),
    }
}

fn watching(body: impl FnOnce(&'static Probe, &mut Thread, &Objects)) {
    if let Some((probe, objects)) =
        probe::started().filter(|probe| probe.is_capturing()).zip(OBJECTS.get())
    {
        callbacks::on_thread(probe, |thread| body(probe, thread, objects));
    }
}

fn note_graph() {
    watching(|probe, _, _| _ = probe.write(State::note_graph));
}

fn escape(gil: Gil<'_>, object: usize, kind: EscapeKind) {
    watching(|probe, _, objects| {
        // SAFETY: the object keeps its tensor alive, and its caller keeps the object.
        let tensor = objects
            .tensor(gil, object)
            .and_then(|address| unsafe { probe.host.torch.tensor(address) });
        let Some(storage) = tensor.and_then(|tensor| tensor.storage()) else { return };
        probe.write(|state, writer| {
            if let Some(tracked) = state.lineage.at(storage.address()) {
                tracked.is_exposed |= kind == EscapeKind::Exported;
                tracked.escape(writer, kind);
            }
        });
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
