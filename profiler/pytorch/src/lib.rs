//! The probe that watches an unmodified PyTorch program from inside its process.
//!
//! `python/sitecustomize.py` loads this library after torch. It links to neither torch nor Python:
//! the modules `torch` and `python` hold all that it knows of their private layouts, and check it before
//! use. `docs/pytorch.md` explains the whole.

mod borrowed;
mod callbacks;
mod confirm;
mod extensions;
mod files;
mod fork;
mod gpu;
mod heap;
mod hooks;
mod layouts;
mod levels;
mod library;
mod lineage;
mod modules;
mod ops;
mod passes;
mod peek;
mod probe;
mod python;
mod ranges;
mod requests;
mod sampling;
mod schema;
mod sources;
mod stacks;
mod state;
mod steps;
mod switchboard;
mod torch;
mod unrecorded;
mod workers;

use std::ffi::{CStr, c_char};
use std::{panic, slice};

/// Why the probe cannot work, as a clause for the user.
type Failure = String;

/// Carries out a request from the Python side. On failure it writes the reason and gives `false`.
///
/// # Safety
///
/// `request` must be a C string, and `failure` must point to `capacity` zeroed, writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dltop_request(
    request: *const c_char,
    failure: *mut u8,
    capacity: usize,
) -> bool {
    // SAFETY: the caller's contract.
    let (request, failure) =
        unsafe { (CStr::from_ptr(request), slice::from_raw_parts_mut(failure, capacity)) };
    let outcome = panic::catch_unwind(|| requests::serve(request.to_bytes()));
    let Err(reason) = outcome.unwrap_or_else(|_| Err("an internal error".to_owned())) else {
        return true;
    };
    let length = reason.len().min(capacity.saturating_sub(1));
    failure[..length].copy_from_slice(&reason.as_bytes()[..length]);
    false
}
