//! The functions that torch's libraries export.

use std::ffi::c_char;

use super::allocator::Allocator;
use super::{CPU, CUDA, Callback};
use crate::Failure;
use crate::library::Library;

/// The settings of a thread that change what an op computes.
#[derive(Clone, Copy, Default)]
pub struct Modes {
    pub grad: bool,
    /// Inference mode, the default dtype, and autocast's dtype for the CPU and for CUDA.
    pub others: [i8; 4],
}

impl Modes {
    pub fn autocasts(&self) -> bool {
        self.others[2..] != [-1, -1]
    }
}

pub struct Functions {
    pub allocator: Option<Allocator>,
    add_global: unsafe extern "C" fn(Callback) -> u64,
    add_to_thread: unsafe extern "C" fn(Callback) -> u64,
    remove: unsafe extern "C" fn(u64),
    pub(super) name: unsafe extern "C" fn(usize) -> *const c_char,
    pub(super) requires_grad: unsafe extern "C" fn(usize) -> bool,
    thread: unsafe extern "C" fn() -> u64,
    next_node: unsafe extern "C" fn() -> u64,
    backward_pass: unsafe extern "C" fn() -> i32,
    grad_mode: unsafe extern "C" fn() -> bool,
    inference_mode: unsafe extern "C" fn() -> bool,
    default_dtype: unsafe extern "C" fn() -> i8,
    autocast: unsafe extern "C" fn(i8) -> bool,
    autocast_dtype: unsafe extern "C" fn(i8) -> i8,
}

impl Functions {
    pub fn find(folder: &str) -> Result<Self, Failure> {
        let (torch, c10) =
            (Library::loaded(folder, "libtorch_cpu.so")?, Library::loaded(folder, "libc10.so")?);
        // SAFETY: each mangled name spells its arguments out, and the fields' types follow the
        // declarations in torch's headers. None of these functions throws.
        unsafe {
            Ok(Self {
                allocator: Allocator::find(&c10),
                add_global: torch
                    .function(c"_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE")?,
                add_to_thread: torch
                    .function(c"_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE")?,
                remove: torch.function(c"_ZN2at14removeCallbackEm")?,
                name: torch.function(c"_ZNK2at14RecordFunction4nameEv")?,
                requires_grad: c10.function(c"_ZNK3c1010TensorImpl13requires_gradEv")?,
                thread: torch.function(c"_ZN2at14RecordFunction15currentThreadIdEv")?,
                next_node: torch.function(c"_ZN2at15sequence_number4peekEv")?,
                backward_pass: torch
                    .function(c"_ZN5torch8autograd25get_current_graph_task_idEv")?,
                grad_mode: c10.function(c"_ZN3c108GradMode10is_enabledEv")?,
                inference_mode: c10.function(c"_ZN3c1013InferenceMode10is_enabledEv")?,
                default_dtype: c10.function(c"_ZN3c1031get_default_dtype_as_scalartypeEv")?,
                autocast: torch
                    .function(c"_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE")?,
                autocast_dtype: torch
                    .function(c"_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE")?,
            })
        }
    }

    /// Adds a callback for every thread. Torch's header warns against that while others run ops,
    /// but since 1.12 each thread works on a copy of the list, which it renews under a lock.
    pub fn add(&self, callback: Callback) -> u64 {
        // SAFETY: the struct has torch's layout, as calibration showed by being called through one.
        unsafe { (self.add_global)(callback) }
    }

    pub(super) fn add_to_thread(&self, callback: Callback) -> u64 {
        // SAFETY: assumed, as nothing can check it first: the layout is the same from torch 2.4 on.
        unsafe { (self.add_to_thread)(callback) }
    }

    /// Removes one of this thread's callbacks, or one of all threads'. An op that has begun still ends with it.
    pub fn remove(&self, handle: u64) {
        // SAFETY: it takes any number, and warns of one that it does not know.
        unsafe { (self.remove)(handle) }
    }

    /// The number that the next autograd node made on this thread will have, and the thread's own.
    pub fn next_node(&self) -> (u64, u64) {
        // SAFETY: both only read thread-locals.
        unsafe { ((self.next_node)(), (self.thread)()) }
    }

    /// The number of the backward pass that this thread is running.
    pub fn backward_pass(&self) -> Option<i32> {
        // SAFETY: it only reads a thread-local.
        Some(unsafe { (self.backward_pass)() }).filter(|pass| *pass >= 0)
    }

    pub fn modes(&self) -> Modes {
        // SAFETY: these only read settings. Autocast knows both types of device.
        unsafe {
            let cast =
                |device| if (self.autocast)(device) { (self.autocast_dtype)(device) } else { -1 };
            let others = [
                (self.inference_mode)().into(),
                (self.default_dtype)(),
                cast(CPU as i8),
                cast(CUDA as i8),
            ];
            Modes { grad: (self.grad_mode)(), others }
        }
    }
}
