//! The built-in functions whose calls tell what no op does.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;

use dltop_trace::SettingKind;

use super::contents;
use super::ipython::CellCode;
use super::methods::{Convention, Hook, Patcher};
use super::objects::{Arguments, Gil, Object, Objects};
use super::samples::Samples;
use crate::sys::peek::{Checked, Direct, Memory};
use crate::sys::torch::Tensor;

/// What the program is about to do.
pub enum Intercepted<'a> {
    /// Hand a tensor's memory to code outside torch, or work on it there.
    TensorAccess(Tensor<'a>, Access),
    /// Enter or leave a dual level of forward-mode autograd.
    ForwardMode {
        is_on: bool,
    },
    GraphCapture,
    GraphReplay,
    /// Nothing more: a replay has returned.
    GraphReplayed,
    /// End the process by `os._exit`, which runs no exit handler.
    Exit {
        has_failed: bool,
    },
    /// Call `os.write`.
    Write,
    /// Perhaps call an `nn.Module`.
    ModuleCall(Gil<'a>),
    /// Use a file that it has just opened. `file` tells it from the others that are open.
    FileOpened {
        file: usize,
        descriptor: c_int,
    },
    FileClose {
        file: usize,
    },
    /// Switch gradients on or off.
    GradMode(Gil<'a>),
    /// With the tensor that it starts from, if that is one.
    Backward(Gil<'a>, Option<Tensor<'a>>),
    /// Perhaps end a `record_function` range.
    RangeEnding(Gil<'a>),
    /// Go on after a backward pass.
    AfterBackward,
    /// Go on after setting or removing a variable of its environment.
    EnvironmentChanged,
    /// Call `gc.collect`, or go on after that.
    ForcedCollection {
        is_over: bool,
    },
    CollectionStarts,
    /// Go on after a collection that has freed so many objects.
    CollectionEnded {
        freed: u64,
    },
    /// Change a setting that can slow it.
    Sets(SettingKind),
    /// Run a part of a notebook's cell.
    Cell(CellCode<'a>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// By a pointer or DLPack. The other code may write there at any later time.
    Export,
    /// By a pointer to constant data.
    Read,
    /// By its storage, which is mostly taken to be saved or copied, but can be written.
    Storage,
    /// A Python function writes each element, perhaps from other tensors.
    Overwrite,
}

/// Which of the hooks are in place.
#[derive(Clone, Copy, Default)]
pub struct Watched {
    pub reads: bool,
    pub files: bool,
    pub modules: bool,
    pub training: bool,
}

static HANDLER: OnceLock<fn(Intercepted<'_>)> = OnceLock::new();
static WATCHED: OnceLock<Watched> = OnceLock::new();

/// `None` until the Python side has asked for the hooks.
pub fn watched() -> Option<Watched> {
    WATCHED.get().copied()
}

pub(super) fn tell(call: Intercepted<'_>) {
    if let Some(handler) = HANDLER.get() {
        // A panic must not reach Python.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| handler(call)));
    }
}

/// # Safety
///
/// `object` must be null, or an argument of the hooked call.
unsafe fn tell_access(gil: Gil<'_>, object: usize, access: Access) {
    // SAFETY: the caller's contract. CPython keeps a call's arguments alive.
    let object = unsafe { Object::new(object) };
    if let Some(tensor) = object.and_then(|object| Objects::get()?.tensor(gil, object)) {
        tell(Intercepted::TensorAccess(tensor, access));
    }
}

/// # Safety
///
/// The arguments must be those of a call of `exec` or `eval`, by the positional convention.
unsafe fn tell_cell(gil: Gil<'_>, [array, positional, _]: Arguments) {
    // SAFETY: the caller's contract. The array has that many objects, which CPython keeps alive.
    let code = (positional > 0).then(|| unsafe { Object::new(Direct::new().word(array)) });
    // A panic must not reach Python.
    let read = std::panic::AssertUnwindSafe(|| CellCode::read(gil, code??));
    if let Ok(Some(cell)) = std::panic::catch_unwind(read) {
        tell(Intercepted::Cell(cell));
    }
}

/// Declares a hook: by what it tells before the function, or by the parts of its implementation.
macro_rules! hook {
    ($name:ident, receiver: $access:expr) => {
        hook!($name, unsafe fn before(gil: Gil<'_>, tensor: usize, _: Arguments) {
            // SAFETY: it is the call's receiver.
            unsafe { tell_access(gil, tensor, $access) }
        });
    };
    ($name:ident, argument: $access:expr) => {
        hook! {
            $name,
            const CONVENTION: Convention = Convention::Object;
            unsafe fn before(gil: Gil<'_>, _: usize, [tensor, ..]: Arguments) {
                // SAFETY: by this convention it is the one argument, or a tuple of them.
                unsafe { tell_access(gil, tensor, $access) }
            }
        }
    };
    ($name:ident, runs_code) => {
        hook! {
            $name,
            const CONVENTION: Convention = Convention::Positional;
            unsafe fn before(gil: Gil<'_>, _: usize, arguments: Arguments) {
                // SAFETY: they are the arguments of a call by that convention.
                unsafe { tell_cell(gil, arguments) }
            }
        }
    };
    ($name:ident, |$gil:tt, $receiver:tt| $call:expr) => {
        hook!($name, unsafe fn before($gil: Gil<'_>, $receiver: usize, _: Arguments) { tell($call) });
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

hook!(Pointer, receiver: Access::Export);
hook!(ConstPointer, receiver: Access::Read);
hook!(Storage, receiver: Access::Storage);
hook!(Dlpack, argument: Access::Export);
hook!(NewDlpack, argument: Access::Export);
hook!(Apply, receiver: Access::Overwrite);
hook!(Map, receiver: Access::Overwrite);
hook!(Map2, receiver: Access::Overwrite);
hook!(EnterDualLevel, |_, _| Intercepted::ForwardMode { is_on: true });
hook!(ExitDualLevel, |_, _| Intercepted::ForwardMode { is_on: false });
hook!(Capture, |_, _| Intercepted::GraphCapture);
hook! {
    Replay,
    unsafe fn before(_: Gil<'_>, _: usize, _: Arguments) {
        tell(Intercepted::GraphReplay);
    }

    fn after() {
        tell(Intercepted::GraphReplayed);
    }
}
hook!(Write, |_, _| Intercepted::Write);
hook!(SetAnomaly, |_, _| Intercepted::Sets(SettingKind::AnomalyMode));
hook!(SetThreads, |_, _| Intercepted::Sets(SettingKind::TooManyThreads));
hook! {
    Collect,
    unsafe fn before(_: Gil<'_>, _: usize, _: Arguments) {
        tell(Intercepted::ForcedCollection { is_over: false });
    }

    fn after() {
        tell(Intercepted::ForcedCollection { is_over: true });
    }
}
// Every call of a module starts by calling one of these two.
hook!(IsTracing, |gil, _| Intercepted::ModuleCall(gil));
hook!(TracingState, |gil, _| Intercepted::ModuleCall(gil));
hook!(GradMode, |gil, _| Intercepted::GradMode(gil));
// `record_function` enters this guard just before its range ends.
hook!(DisableSubclasses, |gil, _| Intercepted::RangeEnding(gil));
hook!(Exec, runs_code);
hook!(Eval, runs_code);
hook!(Close, |_, file| Intercepted::FileClose { file });
hook! {
    Exit,
    const CONVENTION: Convention = Convention::Array;
    unsafe fn before(gil: Gil<'_>, _: usize, arguments: Arguments) {
        // SAFETY: they are the arguments of a call by that convention.
        let status = |objects: &Objects| unsafe { objects.one_int(gil, arguments, "status") };
        // A call with a wrong argument raises an error, and the program goes on.
        if let Some(status) = Objects::get().map_or(Some(0), status) {
            tell(Intercepted::Exit { has_failed: status != 0 });
        }
    }
}
hook! {
    Open,
    unsafe fn initialised(_: Gil<'_>, file: usize) {
        if let Some(objects) = Objects::get() {
            // SAFETY: this hook is on the initialiser of `FileIO`, so the object is one.
            tell(Intercepted::FileOpened { file, descriptor: unsafe { objects.descriptor(file) } });
        }
    }
}
hook! {
    Backward,
    const CONVENTION: Convention = Convention::Object;
    unsafe fn before(gil: Gil<'_>, _: usize, [arguments, ..]: Arguments) {
        // SAFETY: by this convention it is the tuple of the arguments, of which the roots are the first.
        let roots = unsafe { Object::new(arguments) }.and_then(|it| it.items(gil).first().copied());
        let root = roots.filter(|it| it.length(gil) == Some(1)).and_then(|it| it.tensor(gil));
        tell(Intercepted::Backward(gil, root));
    }

    fn after() {
        tell(Intercepted::AfterBackward);
    }
}
hook!(
    SetVariable,
    fn after() {
        tell(Intercepted::EnvironmentChanged);
    }
);
hook!(
    RemoveVariable,
    fn after() {
        tell(Intercepted::EnvironmentChanged);
    }
);

/// Puts in place those hooks that pass their checks. Only the first call does anything.
pub(in crate::sys) fn install(samples: &Samples, handler: fn(Intercepted<'_>)) {
    if HANDLER.set(handler).is_ok() {
        WATCHED.get_or_init(|| patch(samples).unwrap_or_default());
    }
}

fn patch(samples: &Samples) -> Option<Watched> {
    let memory = Checked::open().ok()?;
    let patcher = Patcher::new(&memory, samples);
    patcher.function::<Exit>("_exit");
    patcher.function::<Write>("write");
    patcher.function::<Collect>("collect");
    patcher.function::<SetAnomaly>("set_anomaly_enabled");
    patcher.function::<SetThreads>("set_num_threads");
    patcher.function::<SetVariable>("putenv");
    patcher.function::<RemoveVariable>("unsetenv");
    patcher.function::<EnterDualLevel>("_enter_dual_level");
    patcher.function::<ExitDualLevel>("_exit_dual_level");
    contents::prepare();
    patcher.function::<Exec>("exec");
    patcher.function::<Eval>("eval");
    Objects::calibrate(&memory, samples)?;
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
    patcher.function::<GradMode>("_set_grad_enabled");
    let training = [
        patcher.function::<Backward>("run_backward"),
        patcher.function::<DisableSubclasses>("__enter__"),
    ];
    Some(Watched {
        reads: always == [Some(true); 6] && !newer.contains(&Some(false)),
        files: patcher.function::<Close>("close") == Some(true)
            && patcher.file_initialiser::<Open>(),
        modules: calls.contains(&Some(true)),
        training: calls.contains(&Some(true)) && training == [Some(true); 2],
    })
}
