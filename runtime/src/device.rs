//! Devices, and the boundary between ops and kernels.
//!
//! An op checks shapes, allocates its result and defines its gradient. Only then does it call a
//! kernel, through [`kernel!`]. The cache, the pool, plans and fusion all lie on the op's side, so
//! a new back end is a variant here and a module with the functions that `cpu` has.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fmt};

use dltop_trace::events::WORKER_VARIABLE;

use crate::error::{Error, OpError, Result};
use crate::{cuda, settings};

const VARIABLE: &str = "DLTOP_DEVICE";

/// Where a tensor lives and its ops run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Main memory.
    Cpu,
    /// The first NVIDIA GPU that the process can see. `CUDA_VISIBLE_DEVICES` chooses another.
    Cuda,
}

static DEFAULT_IS_CUDA: LazyLock<AtomicBool> = LazyLock::new(|| {
    let name = env::var_os(VARIABLE).filter(|name| !name.is_empty()).unwrap_or("cpu".into());
    let device = name.to_string_lossy().parse::<Device>();
    let device = device.inspect_err(|problem| settings::ignore(VARIABLE, problem));
    AtomicBool::new(device == Ok(Device::Cuda) && !is_worker())
});

thread_local! {
    static THREAD_DEVICE: Cell<Option<Device>> = const { Cell::new(None) };
}

impl Device {
    /// Every device.
    pub const ALL: [Self; 2] = [Self::Cpu, Self::Cuda];

    /// Where this thread makes new tensors: on the CPU, unless [`on_device`], [`set_default_device`]
    /// or `DLTOP_DEVICE=cuda` says otherwise.
    #[inline]
    pub fn current() -> Self {
        let default = || if DEFAULT_IS_CUDA.load(Relaxed) { Self::Cuda } else { Self::Cpu };
        THREAD_DEVICE.get().unwrap_or_else(default)
    }

    /// Its name, which `parse` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        }
    }

    /// Returns the device's description, or why it cannot be used. The first call loads its
    /// libraries.
    #[track_caller]
    pub fn open(self) -> Result<&'static str> {
        match self {
            Self::Cpu => Ok("the processor"),
            Self::Cuda => self.wrap_error(cuda::driver::gpu().map(|gpu| gpu.description.as_str())),
        }
    }

    /// Waits for the device's queued work, and returns the error of any that has failed. Reading a
    /// tensor's values does the same.
    #[track_caller]
    pub fn synchronize(self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            Self::Cuda => self.wrap_error(cuda::synchronize()),
        }
    }

    #[track_caller]
    fn wrap_error<T>(self, outcome: Result<T, OpError>) -> Result<T> {
        match outcome {
            Ok(value) => Ok(value),
            Err(cause) => Err(Error::new(self.name(), &[], cause)),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

impl std::str::FromStr for Device {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| {
            format!("{name:?} is not one of {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

/// Makes new tensors on `device` from now on, on every thread, if that can be used.
///
/// A worker process of a data loader stays on the CPU.
#[track_caller]
pub fn set_default_device(device: Device) -> Result<()> {
    if !is_worker() {
        device.open()?;
        DEFAULT_IS_CUDA.store(device == Device::Cuda, Relaxed);
    }
    Ok(())
}

/// Runs `body` with this thread's new tensors on `device`.
pub fn on_device<T>(device: Device, body: impl FnOnce() -> T) -> T {
    struct Restore(Option<Device>);
    impl Drop for Restore {
        fn drop(&mut self) {
            THREAD_DEVICE.set(self.0);
        }
    }
    let _restore = Restore(THREAD_DEVICE.replace(Some(device)));
    body()
}

fn is_worker() -> bool {
    env::var_os(WORKER_VARIABLE).is_some()
}

#[cold]
pub(crate) fn mixed_devices_error() -> OpError {
    "its tensors are on different devices: `to_device` moves one".into()
}

/// Calls a function of the back end of `$device`. A trait would state each signature a third time.
macro_rules! kernel {
    ($device:expr, $module:ident::$function:ident($($argument:expr),* $(,)?)) => {
        match $device {
            $crate::Device::Cpu => $crate::cpu::$module::$function($($argument),*),
            $crate::Device::Cuda => $crate::cuda::$module::$function($($argument),*),
        }
    };
}
pub(crate) use kernel;
