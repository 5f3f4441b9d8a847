//! Compiled kernels: loading them, and launching them.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Mutex;

use cudarc::driver::{result, sys};
use dltop_trace::KernelKind;

use super::{During, Gpu, opened};
use crate::error::OpError;
use crate::lock;

/// Compiled kernels, loaded on the GPU.
pub(crate) struct Module {
    handle: sys::CUmodule,
    functions: Mutex<Vec<(&'static str, sys::CUfunction)>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Gpu {
    pub fn compile(&self, source: &str) -> Result<Module, OpError> {
        let image = self.compiler.compile(source)?;
        self.bind()?;
        // SAFETY: the image is a whole cubin, or PTX with its final NUL. The driver copies it.
        let handle = unsafe { result::module::load_data(image.as_ptr().cast()) };
        Ok(Module { handle: handle.during("loading a kernel")?, functions: Mutex::default() })
    }

    /// Queues the kernel `name` of `module`. `arguments` is laid out as a C struct. Every address
    /// among them must be the device's, from a `View` or a `Check`.
    pub(in crate::cuda) fn launch(
        &self,
        module: &Module,
        name: &'static str,
        [blocks, threads]: [u32; 2],
        arguments: &[u8],
    ) -> Result<(), OpError> {
        let kind = match name {
            "fill" => KernelKind::Fill,
            "copy" => KernelKind::Copy,
            _ => KernelKind::Compute,
        };
        self.enqueue(name, kind, || {
            let (function, mut size) = (module.function(name)?, arguments.len());
            let key = |number: u32| ptr::without_provenance_mut::<c_void>(number as usize);
            let mut extra = [
                key(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
                arguments.as_ptr().cast_mut().cast(),
                key(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
                (&raw mut size).cast(),
                key(sys::CU_LAUNCH_PARAM_END_AS_INT),
            ];
            let (stream, extra) = (self.stream.0, extra.as_mut_ptr());
            // SAFETY: the driver copies `size` bytes of arguments before it returns. The caller has
            // put no address of the host in them, so the kernel cannot touch its memory.
            unsafe {
                sys::cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    ptr::null_mut(),
                    extra,
                )
            }
            .result()
            .during("the launch")
        })
    }
}

impl Module {
    fn function(&self, name: &'static str) -> Result<sys::CUfunction, OpError> {
        let mut functions = lock(&self.functions);
        if let Some(&(_, function)) = functions.iter().find(|(known, _)| *known == name) {
            return Ok(function);
        }
        let symbol = CString::new(format!("dltop_{name}")).map_err(|error| error.to_string())?;
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(self.handle, symbol) };
        function.inspect(|&function| functions.push((name, function))).during("cuModuleGetFunction")
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if opened().is_some_and(|gpu| gpu.synchronize().is_ok()) {
            // SAFETY: none of its kernels is still queued, and nobody can launch another.
            let _ = unsafe { result::module::unload(self.handle) };
        }
    }
}
