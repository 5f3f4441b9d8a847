//! Shows the probe each call by which torch can wait for a GPU, in an op or not.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;

use super::OF_TORCH_CUDA;
use crate::sys::library::Library;
use crate::sys::library::wrap::{self, FUNCTIONS, Originals, Wrapper};
use crate::sys::torch::allocator::OF_CUDA;

const CALLS: [(&CStr, bool); FUNCTIONS] = [
    (c"cudaStreamSynchronize", true),
    (c"cudaDeviceSynchronize", true),
    (c"cudaEventSynchronize", true),
    (c"cudaFree", true),
    // It blocks only for memory that is not pinned.
    (c"cudaMemcpyAsync", false),
];

pub trait Observer {
    type Begun;

    fn before(call: &'static str, always_waits: bool) -> Option<Self::Begun>;
    fn after(begun: Self::Begun);
}

struct Calls<O>(PhantomData<O>);

impl<O: Observer> Wrapper for Calls<O> {
    const NAMES: [&'static CStr; FUNCTIONS] =
        [CALLS[0].0, CALLS[1].0, CALLS[2].0, CALLS[3].0, CALLS[4].0];
    type Begun = O::Begun;

    fn originals() -> &'static Originals {
        static ORIGINALS: Originals = [const { AtomicUsize::new(0) }; FUNCTIONS];
        &ORIGINALS
    }

    fn before(position: usize) -> Option<O::Begun> {
        let (name, always_waits) = CALLS[position];
        O::before(name.to_str().ok()?, always_waits)
    }

    fn after(begun: O::Begun) {
        O::after(begun);
    }
}

/// Returns whether the waits of ops will be seen. It reads torch's libraries, which are in `folder`.
pub fn watch<O: Observer>(folder: &str) -> bool {
    let libraries = [
        ("libtorch_cuda.so", OF_TORCH_CUDA),
        ("libc10_cuda.so", OF_CUDA),
        ("libtorch_python.so", c"initModule"),
    ];
    let [of_ops, ..] = libraries.map(|(name, own)| {
        // SAFETY: they are C functions of this kind in `cuda_runtime_api.h`.
        Library::loaded(folder, name)
            .is_ok_and(|library| unsafe { wrap::wrap::<Calls<O>>(&library, own) }[0])
    });
    of_ops
}
