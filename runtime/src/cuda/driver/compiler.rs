//! From a kernel's source to its code, by NVRTC.

use std::ffi::CString;

use cudarc::nvrtc::{result as nvrtc, sys as nvrtc_sys};

use super::{During, Version, missing};
use crate::error::{OpError, require};

pub(super) struct Compiler {
    pub version: Version,
    /// The compute capability to compile for, as in `sm_90`.
    target: i32,
    /// Machine code loads under any driver of its major version, and PTX only under one that is as
    /// new as NVRTC. So PTX is only for a GPU that NVRTC does not know.
    knows_gpu: bool,
}

impl Compiler {
    pub fn open(driver: Version, capability: i32) -> Result<Self, OpError> {
        // SAFETY: this loads NVIDIA's library, whose initialisers expect nothing of us.
        if !unsafe { nvrtc_sys::is_culib_present() } {
            return Err(missing("NVRTC (libnvrtc.so)", "nvidia-cuda-nvrtc"));
        }
        let (mut version, mut count) = (Version(0, 0), 0);
        // SAFETY: it writes two integers.
        let asked = unsafe { nvrtc_sys::nvrtcVersion(&mut version.0, &mut version.1) };
        asked.result().during("nvrtcVersion")?;
        version.require_supported("NVRTC")?;
        require!(
            version.0 <= driver.0,
            "NVRTC {version} is too new for a driver for CUDA {driver}"
        );
        // SAFETY: it writes one integer.
        unsafe { nvrtc_sys::nvrtcGetNumSupportedArchs(&mut count) }.result().during("NVRTC")?;
        let mut known = vec![0; count as usize];
        // SAFETY: it writes as many integers as it has just counted.
        unsafe { nvrtc_sys::nvrtcGetSupportedArchs(known.as_mut_ptr()) }
            .result()
            .during("NVRTC")?;
        let target = known.into_iter().filter(|&known| known <= capability).max();
        let target =
            target.ok_or_else(|| format!("NVRTC {version} is too new for sm_{capability}"))?;
        Ok(Self { version, target, knows_gpu: target == capability })
    }

    pub fn compile(&self, source: &str) -> Result<Vec<u8>, OpError> {
        let source = CString::new(source).map_err(|error| error.to_string())?;
        let program = nvrtc::create_program(&source, None).during("nvrtcCreateProgram")?;
        // SAFETY: the program was just made, and is not used after it is destroyed.
        unsafe {
            let image = self.build(program);
            nvrtc::destroy_program(program).during("nvrtcDestroyProgram").and(image)
        }
    }

    /// # Safety
    ///
    /// `program` must be alive.
    unsafe fn build(&self, program: nvrtc_sys::nvrtcProgram) -> Result<Vec<u8>, OpError> {
        let kind = if self.knows_gpu { "sm" } else { "compute" };
        let architecture = format!("--gpu-architecture={kind}_{}", self.target);
        // Left to itself, NVRTC contracts `a * b + c`, and fusion would change bits.
        let options = [&architecture, "--fmad=false", "--std=c++17"];
        // SAFETY: the program is alive, and the image has the size that NVRTC asks for.
        unsafe {
            if let Err(error) = nvrtc::compile_program(program, &options) {
                let log = nvrtc::get_program_log(program).unwrap_or_default();
                let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
                let log: Vec<_> = log.trim_end_matches('\0').split_whitespace().collect();
                return Err(format!("NVRTC failed with {:?}: {}", error.0, log.join(" ")).into());
            }
            if !self.knows_gpu {
                return nvrtc::get_ptx(program).map(bytemuck::cast_vec).during("nvrtcGetPTX");
            }
            let mut size = 0;
            nvrtc_sys::nvrtcGetCUBINSize(program, &mut size)
                .result()
                .during("nvrtcGetCUBINSize")?;
            let mut image = vec![0_u8; size];
            let filled = nvrtc_sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast());
            filled.result().map(|()| image).during("nvrtcGetCUBIN")
        }
    }
}
