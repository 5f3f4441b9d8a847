//! The one function that the library exports, through which the Python side sends requests as JSON.
//!
//! The requests of calibration carry addresses, so they are served here and go no further.

use std::ffi::{CStr, c_char};
use std::{panic, slice};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Failure;
use super::python::hooks::{self, Intercepted};
use super::python::{self, KnownFrames, Samples};
use super::torch::{Backend, calibrate};

/// The safe side of the entry point.
pub trait Handler {
    type Request: DeserializeOwned;
    type Group: DeserializeOwned;

    fn serve(request: Self::Request) -> Result<(), Failure>;
    /// Called around the built-in functions that are hooked.
    fn intercept(call: Intercepted<'_>);
    /// Called with each backend of a group of ranks, once.
    fn watch_backend(backend: Backend, group: Self::Group);
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request<R, G> {
    CheckFrames(KnownFrames),
    BeginCalibration(calibrate::Samples),
    EndCalibration(()),
    WatchMethods(Samples),
    WatchCollector(()),
    WatchBackend { wrapper: usize, torch_libraries: String, group: G },
    Probe(R),
}

/// Exports `dltop_request`, which serves requests with a [`Handler`].
macro_rules! export_entry_point {
    ($handler:ty) => {
        /// Serves a request. On failure it writes the reason and returns `false`.
        ///
        /// # Safety
        ///
        /// `request` must be a C string from `python/_dltop`, whose addresses are those of the live
        /// objects that it says. `failure` must point to `capacity` zeroed, writable bytes.
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn dltop_request(
            request: *const std::ffi::c_char,
            failure: *mut u8,
            capacity: usize,
        ) -> bool {
            // SAFETY: the caller's contract.
            unsafe { $crate::sys::entry::serve::<$handler>(request, failure, capacity) }
        }
    };
}
pub(crate) use export_entry_point;

/// # Safety
///
/// As for `dltop_request`.
pub unsafe fn serve<H: Handler>(request: *const c_char, failure: *mut u8, capacity: usize) -> bool {
    // SAFETY: the caller's contract.
    let (request, failure) =
        unsafe { (CStr::from_ptr(request), slice::from_raw_parts_mut(failure, capacity)) };
    let outcome = panic::catch_unwind(|| {
        match serde_json::from_slice(request.to_bytes()).map_err(|error| error.to_string())? {
            Request::CheckFrames(known) => python::calibrate(&known),
            Request::BeginCalibration(samples) => calibrate::begin(&samples),
            Request::EndCalibration(()) => calibrate::end(),
            Request::WatchMethods(samples) => {
                hooks::install(&samples, H::intercept);
                Ok(())
            }
            Request::WatchCollector(()) => python::collector::prepare(),
            Request::WatchBackend { wrapper, torch_libraries, group } => {
                // SAFETY: the caller's contract. The Python side holds the backend until this returns.
                if let Some(backend) = unsafe { Backend::new(wrapper, &torch_libraries) } {
                    H::watch_backend(backend, group);
                }
                Ok(())
            }
            Request::Probe(request) => H::serve(request),
        }
    });
    let Err(reason) = outcome.unwrap_or_else(|_| Err("an internal error".to_owned())) else {
        return true;
    };
    let length = reason.len().min(capacity.saturating_sub(1));
    failure[..length].copy_from_slice(&reason.as_bytes()[..length]);
    false
}
