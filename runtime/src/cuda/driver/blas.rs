//! cuBLAS.

use std::ptr::without_provenance_mut;
use std::sync::OnceLock;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::{result, sys};
use dltop_trace::KernelKind;

use super::stream::Stream;
use super::{During, Gpu, missing};
use crate::error::OpError;
use crate::memory::Buffer;
use crate::{DType, Device};

pub(super) struct Blas {
    /// Never destroyed.
    handle: sys::cublasHandle_t,
    /// Allocated from the pool at the first product. One serves all products, as they run in order.
    workspace: OnceLock<Buffer>,
    workspace_bytes: usize,
}

/// Evenly spaced matrices, as cuBLAS sees them: by columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Factor {
    pub address: u64,
    pub transposed: bool,
    /// The distance between the columns in memory.
    pub leading: usize,
    /// The distance between the matrices.
    pub stride: usize,
}

/// `c = alpha * a * b + beta * c`, where `a` is `m` by `k` and `b` is `k` by `n`. No size is 0.
pub(crate) struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    pub alpha: f32,
    pub beta: f32,
    pub a: Factor,
    pub b: Factor,
    pub c: Factor,
}

impl Blas {
    /// `generation` is the major number of the GPU's compute capability.
    pub fn open(stream: &Stream, generation: i32) -> Result<Self, OpError> {
        // SAFETY: this loads NVIDIA's library, whose initialisers expect nothing of us. The
        // function is only looked for: it came with CUDA 11, after the others that are called here.
        let is_usable = unsafe {
            sys::is_culib_present() && sys::culib().get::<fn()>(b"cublasSetWorkspace_v2").is_ok()
        };
        if !is_usable {
            return Err(missing("cuBLAS (libcublas.so)", "nvidia-cublas"));
        }
        let handle = result::create_handle().during("cublasCreate")?;
        // SAFETY: both are alive. This resets the workspace, so it must come first.
        unsafe { result::set_stream(handle, stream.0.cast()) }.during("cublasSetStream")?;
        // The sizes that NVIDIA recommends.
        let workspace_bytes = if generation >= 9 { 32 << 20 } else { 4 << 20 };
        Ok(Self { handle, workspace: OnceLock::new(), workspace_bytes })
    }
}

impl Gpu {
    /// The addresses in `gemm` must be the device's, from `View`s.
    pub(in crate::cuda) fn multiply(&self, gemm: &Gemm) -> Result<(), OpError> {
        let Blas { handle, ref workspace, workspace_bytes } = self.blas;
        let Gemm { ref alpha, ref beta, a, b, c, .. } = *gemm;
        let sizes = [gemm.m, gemm.n, gemm.k, gemm.batch, a.leading, b.leading, c.leading];
        if let Some(size) = sizes.iter().find(|&&size| i32::try_from(size).is_err()) {
            return Err(format!("a length of {size} is too large for cuBLAS").into());
        }
        let [m, n, k, batch, lda, ldb, ldc] = sizes.map(|size| size as i32);
        let [ta, tb] = [a, b].map(|it| if it.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N });
        let [sa, sb, sc] = [a, b, c].map(|it| it.stride as i64);
        let [a, b, c] = [a, b, c].map(|it| without_provenance_mut::<f32>(it.address as usize));
        // Allocating emits an event, which must not happen under the queue's lock.
        let allocate = || Buffer::uninit(Device::Cuda, DType::Bool, workspace_bytes);
        let mut allocated = workspace.get().is_none().then(allocate).transpose()?;
        self.enqueue("sgemm", KernelKind::Compute, || {
            if let Some(buffer) = allocated.take_if(|_| workspace.get().is_none()) {
                let address = without_provenance_mut(buffer.address()? as usize);
                // SAFETY: the memory is aligned to 256 bytes, and is kept for as long as the handle.
                let set = unsafe { sys::cublasSetWorkspace_v2(handle, address, workspace_bytes) };
                set.result().during("cublasSetWorkspace")?;
                workspace.get_or_init(|| buffer);
            }
            // SAFETY: the queue's lock gives this thread the handle. `alpha` and `beta` are read
            // before the call returns, and the other addresses are the device's.
            unsafe {
                match batch {
                    1 => {
                        result::sgemm(handle, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
                    }
                    _ => result::sgemm_strided_batched(
                        handle, ta, tb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc,
                        batch,
                    ),
                }
            }
            .during("cublasSgemm")
        })
    }
}
