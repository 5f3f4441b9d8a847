//! NVIDIA's libraries, as torch has loaded them.

/// Lists a library's functions once. Handles and addresses are words, and each returns a status.
macro_rules! functions {
    ($table:ident; $($name:ident: $($symbol:literal)|+ ($($argument:ty),*);)*) => {
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl $table {
            fn find(library: &Library) -> Result<Self, Failure> {
                Ok(Self {$(
                    // SAFETY: each has this signature in the library's header.
                    $name: unsafe { super::first_of(library, &[$($symbol),+]) }?,
                )*})
            }
        }
    };
}

mod activity;
pub mod cupti;
mod driver;
pub mod waits;

use std::ffi::{CStr, c_int};

pub use driver::{
    Event, Pinned, Stream, StreamId, bus_id, find_torch, forget_the_parent, has_torch,
};

use super::Failure;
use super::library::Library;

/// A function of `libtorch_cuda.so` whose name is stable.
const OF_TORCH_CUDA: &CStr = c"aoti_torch_get_current_cuda_stream";

fn checked(call: &str, code: c_int) -> Result<(), Failure> {
    if code == 0 { Ok(()) } else { Err(format!("{call} gave the error {code}")) }
}

/// # Safety
///
/// `F` must be the type of each of the functions.
unsafe fn first_of<F: Copy>(library: &Library, symbols: &[&CStr]) -> Result<F, Failure> {
    let known = symbols.iter().find(|symbol| library.address(symbol).is_some());
    // SAFETY: the caller's contract.
    unsafe { library.function(known.unwrap_or(&symbols[0])) }
}
