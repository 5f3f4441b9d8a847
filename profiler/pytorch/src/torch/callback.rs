//! How torch calls the probe.

use super::Scope;

/// `at::RecordFunctionCallback`.
#[repr(C)]
pub struct Callback {
    /// Returns a `unique_ptr`, which on x86-64 means writing it through a first, hidden argument.
    start: unsafe extern "C" fn(*mut usize, usize) -> *mut usize,
    end: unsafe extern "C" fn(usize, usize),
    probability: f64,
    scopes: [bool; 10],
    needs_inputs: bool,
    needs_outputs: bool,
    needs_ids: bool,
}

/// What torch calls as each op or range starts and ends, with its `RecordFunction`'s address.
pub trait Observer {
    /// # Safety
    ///
    /// `record` must be a `RecordFunction` whose start callbacks are running on this thread.
    unsafe fn start(record: usize);
    /// # Safety
    ///
    /// `record` must be a `RecordFunction` whose end callbacks are running on this thread.
    unsafe fn end(record: usize);
}

impl Callback {
    /// A callback for one scope. Only that of ops asks for arguments and results.
    pub fn new<O: Observer>(scope: Scope) -> Self {
        unsafe extern "C" fn start<O: Observer>(context: *mut usize, record: usize) -> *mut usize {
            // SAFETY: torch passes room for the result, and the record that is starting.
            unsafe {
                context.write(0);
                O::start(record);
            }
            context
        }
        unsafe extern "C" fn end<O: Observer>(record: usize, _context: usize) {
            // SAFETY: torch passes the record that is ending.
            unsafe { O::end(record) }
        }
        Self {
            start: start::<O>,
            end: end::<O>,
            probability: 1.0,
            scopes: std::array::from_fn(|each| each == scope as usize),
            needs_inputs: scope == Scope::Function,
            needs_outputs: scope == Scope::Function,
            needs_ids: false,
        }
    }

    /// Makes torch call it for one op in so many, at random, and without arguments or results.
    /// Torch draws for that from a generator of its own.
    pub fn sampled(self, one_in: u32) -> Self {
        Self {
            probability: 1.0 / f64::from(one_in),
            needs_inputs: false,
            needs_outputs: false,
            ..self
        }
    }
}
