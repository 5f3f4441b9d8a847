//! The functions that torch's libraries export.

use std::ffi::c_char;

use dltop_pytorch_core::{AutogradNode, Device, Modes};

use super::Callback;
use crate::sys::Failure;
use crate::sys::library::Library;

/// Torch's handle to a callback that it has been given.
pub struct CallbackHandle(u64);

pub struct Functions {
    add_global: unsafe extern "C" fn(Callback) -> u64,
    add_to_thread: unsafe extern "C" fn(Callback) -> u64,
    remove: unsafe extern "C" fn(u64),
    pub(super) name: unsafe extern "C" fn(usize) -> *const c_char,
    pub(super) requires_grad: unsafe extern "C" fn(usize) -> bool,
    pub(super) gradient: unsafe extern "C" fn(usize) -> usize,
    thread: unsafe extern "C" fn() -> u64,
    next_node: unsafe extern "C" fn() -> u64,
    backward_pass: unsafe extern "C" fn() -> i32,
    grad_mode: unsafe extern "C" fn() -> bool,
    inference_mode: unsafe extern "C" fn() -> bool,
    default_dtype: unsafe extern "C" fn() -> i8,
    autocast: unsafe extern "C" fn(i8) -> bool,
    autocast_dtype: unsafe extern "C" fn(i8) -> i8,
    callback_state: Option<unsafe extern "C" fn() -> usize>,
    anomaly_mode: Option<usize>,
    threads: Option<unsafe extern "C" fn() -> i32>,
}

impl Functions {
    pub(super) fn find(folder: &str) -> Result<Self, Failure> {
        let (torch, c10) =
            (Library::loaded(folder, "libtorch_cpu.so")?, Library::loaded(folder, "libc10.so")?);
        // SAFETY: each mangled name spells its arguments out, and the fields' types follow the
        // declarations in torch's headers. None of these functions throws.
        unsafe {
            Ok(Self {
                add_global: torch
                    .function(c"_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE")?,
                add_to_thread: torch
                    .function(c"_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE")?,
                remove: torch.function(c"_ZN2at14removeCallbackEm")?,
                name: torch.function(c"_ZNK2at14RecordFunction4nameEv")?,
                requires_grad: c10.function(c"_ZNK3c1010TensorImpl13requires_gradEv")?,
                gradient: c10.function(c"_ZNK3c1010TensorImpl4gradEv")?,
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
                callback_state: torch.function(c"_ZN2at24get_record_function_tls_Ev").ok(),
                anomaly_mode: torch.address(c"_ZN5torch8autograd11AnomalyMode8_enabledE"),
                // Torch's own `get_num_threads` also sets OpenMP and MKL up, if nothing has yet.
                threads: torch.function(c"omp_get_max_threads").ok(),
            })
        }
    }

    /// Adds a callback for every thread. Torch's header warns against that while others run ops,
    /// but since 1.12 each thread works on a copy of the list, which it renews under a lock.
    pub fn add(&self, callback: Callback) -> CallbackHandle {
        // SAFETY: the struct has torch's layout, as calibration showed by being called through one.
        CallbackHandle(unsafe { (self.add_global)(callback) })
    }

    pub(super) fn add_to_thread(&self, callback: Callback) -> CallbackHandle {
        // SAFETY: assumed, as nothing can check it first: the layout is the same from torch 2.4 on.
        CallbackHandle(unsafe { (self.add_to_thread)(callback) })
    }

    /// Removes a global callback, or one of this thread's. An op that has begun still ends with it.
    pub fn remove(&self, handle: CallbackHandle) {
        // SAFETY: it takes any number, and warns of one that it does not know.
        unsafe { (self.remove)(handle.0) }
    }

    /// The address of this thread's `RecordFunctionTLS`.
    pub(super) fn callback_state(&self) -> Option<usize> {
        // SAFETY: it only returns the address of a thread-local.
        self.callback_state.map(|state| unsafe { state() })
    }

    /// The sequence number of [`Self::next_node`].
    pub fn next_sequence(&self) -> u64 {
        // SAFETY: it only reads a thread-local.
        unsafe { (self.next_node)() }
    }

    /// The next autograd node that this thread makes.
    pub fn next_node(&self) -> AutogradNode {
        // SAFETY: both only read thread-locals.
        unsafe { AutogradNode { sequence: (self.next_node)(), thread: (self.thread)() } }
    }

    /// The number of the backward pass that this thread is running.
    pub fn backward_pass(&self) -> Option<i32> {
        // SAFETY: it only reads a thread-local.
        let pass = unsafe { (self.backward_pass)() };
        (pass >= 0).then_some(pass)
    }

    pub fn is_detecting_anomalies(&self) -> bool {
        // SAFETY: it is the address of a static `bool`.
        self.anomaly_mode.is_some_and(|flag| unsafe { (flag as *const u8).read_volatile() } != 0)
    }

    /// The number of threads that the calling thread's ops are split over.
    pub fn threads(&self) -> Option<u32> {
        // SAFETY: it only reads a setting.
        self.threads.and_then(|threads| unsafe { threads() }.try_into().ok())
    }

    pub fn modes(&self) -> Modes {
        // SAFETY: these only read settings. Autocast knows both types of device.
        unsafe {
            let autocast = |device| (self.autocast)(device).then(|| (self.autocast_dtype)(device));
            Modes {
                grad: (self.grad_mode)(),
                inference: (self.inference_mode)(),
                default_dtype: (self.default_dtype)(),
                cpu_autocast: autocast(Device::CPU as i8),
                cuda_autocast: autocast(Device::CUDA as i8),
            }
        }
    }
}
