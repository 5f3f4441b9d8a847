//! The boundary between ops and kernels.
//!
//! An op checks shapes, takes its result's memory and says how its gradient is found. Only then
//! does it call a kernel, through [`kernel!`]. The cache, the pool, plans and fusion all lie on the
//! op's side, so a new back end is a variant here and a module with the functions that `cpu` has.

/// Where a tensor lives and its ops run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Main memory.
    Cpu,
}

impl Device {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
        }
    }
}

/// Calls a function of the back end of `$device`. A trait would state each signature a third time.
macro_rules! kernel {
    ($device:expr, $module:ident::$function:ident($($argument:expr),* $(,)?)) => {
        match $device {
            $crate::Device::Cpu => $crate::cpu::$module::$function($($argument),*),
        }
    };
}
pub(crate) use kernel;
