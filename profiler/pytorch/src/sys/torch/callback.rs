//! How torch calls the probe.

use super::call::{Call, Ending, Scope, Starting};
use super::hidden_result::{self, Returning};
use super::{Boxing, Torch};

/// `at::RecordFunctionCallback`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Callback {
    /// The address of a function that returns a `unique_ptr`.
    start: usize,
    end: unsafe extern "C" fn(usize, usize),
    probability: f64,
    scopes: [bool; 10],
    needs_inputs: bool,
    needs_outputs: bool,
    needs_ids: bool,
}

/// What torch calls as each op or range starts and ends. It must not panic.
pub trait Observer {
    fn start(call: &Starting<'_>);
    fn end(call: &Ending<'_>);
}

/// The same with the address of the `RecordFunction`, which calibration needs.
pub(super) trait RawObserver {
    /// # Safety
    ///
    /// `record` must be a `RecordFunction` whose start callbacks are running on this thread.
    unsafe fn start(record: usize);
    /// # Safety
    ///
    /// `record` must be a `RecordFunction` whose end callbacks are running on this thread.
    unsafe fn end(record: usize);
}

impl<O: Observer> RawObserver for O {
    unsafe fn start(record: usize) {
        if let Some(torch) = Torch::get() {
            // SAFETY: the caller's contract. The observer cannot keep the call.
            <O as Observer>::start(&unsafe { Call::new(torch, record) });
        }
    }

    unsafe fn end(record: usize) {
        if let Some(torch) = Torch::get() {
            // SAFETY: the caller's contract. The observer cannot keep the call.
            let call = unsafe { Call::new(torch, record) };
            <O as Observer>::end(&call);
            call.forget_operands();
        }
    }
}

impl Callback {
    /// A callback for one scope. Only the one for ops asks for arguments and results.
    pub fn new<O: Observer>(scope: Scope) -> Self {
        Self::raw::<O>(scope)
    }

    pub(super) fn raw<O: RawObserver>(scope: Scope) -> Self {
        struct Start<O>(O);
        impl<O: RawObserver> Returning for Start<O> {
            #[inline]
            unsafe fn call([context, record, ..]: [usize; 8]) -> usize {
                // SAFETY: torch passes room for the result, and the record that is starting.
                unsafe {
                    (context as *mut usize).write(0);
                    O::start(record);
                }
                context
            }
        }
        unsafe extern "C" fn end<O: RawObserver>(record: usize, _context: usize) {
            // SAFETY: torch passes the record that is ending.
            unsafe { O::end(record) }
        }
        Self {
            start: hidden_result::address::<Start<O>>(),
            end: end::<O>,
            probability: 1.0,
            scopes: std::array::from_fn(|each| each == scope as usize),
            needs_inputs: scope == Scope::Function,
            needs_outputs: scope == Scope::Function,
            needs_ids: false,
        }
    }

    /// The way to have less boxed for it, on the calling thread.
    pub fn boxing(&self) -> Option<Boxing> {
        Boxing::of_this_thread(self.start)
    }

    /// Makes torch call it for one op in so many, at random, and without arguments or results.
    /// Torch uses a random generator of its own for that.
    pub fn sampled(self, one_in: u32) -> Self {
        Self {
            probability: 1.0 / f64::from(one_in),
            needs_inputs: false,
            needs_outputs: false,
            ..self
        }
    }
}
