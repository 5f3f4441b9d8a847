//! Every call into NVIDIA's libraries, which are loaded when the GPU is first asked for.
//!
//! This uses cudarc's `result` layer. Its `safe` one ties events to each buffer to order it between
//! streams, and a single stream needs none.

mod blas;
mod compiler;
mod memory;
mod module;
mod stream;

use std::sync::{Mutex, OnceLock};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

pub(super) use blas::{Factor, Gemm};
pub(crate) use memory::DeviceMemory;
pub(crate) use module::Module;

use crate::error::OpError;

/// Each function that is called here is in CUDA 12.0, and cudarc panics on one that is missing.
const MIN_CUDA_VERSION: Version = Version(12, 0);

/// The first GPU that the process can see.
pub(crate) struct Gpu {
    context: sys::CUcontext,
    stream: stream::Stream,
    /// Held while work is queued, so that nothing comes between a kernel and its events.
    queue: Mutex<stream::Queue>,
    blas: blas::Blas,
    compiler: compiler::Compiler,
    has_memory_pools: bool,
    /// Its PCI address, by which a profiler can ask the driver about it.
    bus_id: String,
    pub multiprocessors: usize,
    /// Its name, and the versions of its libraries.
    pub description: String,
}

// SAFETY: the driver's handles may be used from any thread, and cuBLAS's is used under `queue`.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

static GPU: OnceLock<Result<Gpu, OpError>> = OnceLock::new();

/// The GPU, which the first call opens.
pub(crate) fn gpu() -> Result<&'static Gpu, OpError> {
    GPU.get_or_init(Gpu::open).as_ref().map_err(OpError::clone)
}

/// The GPU, if the program has used it.
#[inline]
pub(crate) fn opened() -> Option<&'static Gpu> {
    GPU.get()?.as_ref().ok()
}

impl Gpu {
    fn open() -> Result<Self, OpError> {
        // SAFETY: this loads NVIDIA's library, whose initialisers expect nothing of us.
        if !unsafe { sys::is_culib_present() } {
            return Err("there is no NVIDIA driver: libcuda.so.1 was not found".into());
        }
        result::init().map_err(|DriverError(code)| match code {
            sys::CUresult::CUDA_ERROR_NO_DEVICE => "the NVIDIA driver sees no GPU".to_owned(),
            code => format!("the NVIDIA driver does not start: {code:?}"),
        })?;
        let mut number = 0;
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut number) }.result().during("cuDriverGetVersion")?;
        let driver = Version(number / 1000, number % 1000 / 10).require_supported("the driver")?;

        let device = result::device::get(0).during("cuDeviceGet")?;
        let attribute = |which| {
            // SAFETY: the driver gave `device`.
            unsafe { result::device::get_attribute(device, which) }.during("cuDeviceGetAttribute")
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let compiler = compiler::Compiler::open(driver, major * 10 + minor)?;
        // SAFETY: the driver gave `device`. The context is never released.
        let context = unsafe { result::primary_ctx::retain(device) }.during("opening the GPU")?;
        // SAFETY: the context was just retained.
        unsafe { result::ctx::set_current(context) }.during("cuCtxSetCurrent")?;
        let stream = stream::Stream::create()?;
        let name = result::device::get_name(device).during("cuDeviceGetName")?;
        let mut bus_id = [0_u8; 32];
        // SAFETY: the driver gave `device`, and writes at most the length that it is given.
        unsafe {
            sys::cuDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), bus_id.len() as i32, device)
        }
        .result()
        .during("cuDeviceGetPCIBusId")?;
        Ok(Self {
            context,
            bus_id: std::ffi::CStr::from_bytes_until_nul(&bus_id)
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            blas: blas::Blas::open(&stream, major)?,
            stream,
            queue: Mutex::default(),
            has_memory_pools: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)?
                != 0,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as _,
            description: format!("{name}, driver for CUDA {driver}, NVRTC {}", compiler.version),
            compiler,
        })
    }

    /// Makes this GPU's context current on this thread. Other code may have switched to another.
    fn bind(&self) -> Result<(), OpError> {
        // SAFETY: the context is never released.
        unsafe { result::ctx::set_current(self.context) }.during("cuCtxSetCurrent")
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Version(i32, i32);

impl Version {
    fn require_supported(self, of: &str) -> Result<Self, OpError> {
        match self >= MIN_CUDA_VERSION {
            true => Ok(self),
            false => {
                Err(format!("{of} is for CUDA {self}, and {MIN_CUDA_VERSION} or later is needed")
                    .into())
            }
        }
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}.{}", self.0, self.1)
    }
}

fn missing(library: &str, package: &str) -> OpError {
    format!(
        "{library} was not found: install the CUDA toolkit or PyPI's {package}, and put its folder \
         on LD_LIBRARY_PATH. A file of just that name, as a toolkit has, wins over a wheel's \
         numbered one"
    )
    .into()
}

/// Names the call that failed, in a library's error.
trait During<T> {
    fn during(self, call: &str) -> Result<T, OpError>;
}

macro_rules! during {
    ($($error:ty),*) => {$(
        impl<T> During<T> for Result<T, $error> {
            fn during(self, call: &str) -> Result<T, OpError> {
                self.map_err(|error| format!("{call} failed with {:?}", error.0).into())
            }
        }
    )*};
}

during!(DriverError, cudarc::nvrtc::result::NvrtcError, cudarc::cublas::result::CublasError);
