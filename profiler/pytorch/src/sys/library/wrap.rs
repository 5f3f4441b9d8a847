//! Runs code of ours around a library's calls of C functions, which are passed on unchanged.

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{mem, panic};

use super::slots::imports;
use super::{Library, symbol_at};

pub const FUNCTIONS: usize = 5;

/// Up to five arguments that are integers or pointers travel in registers, so this passes any such call on.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> c_int;

/// Where the calls of each function went before.
pub type Originals = [AtomicUsize; FUNCTIONS];

pub trait Wrapper {
    const NAMES: [&'static CStr; FUNCTIONS];
    type Begun;

    fn originals() -> &'static Originals;
    /// The function at this position of `NAMES` is about to be called.
    fn before(position: usize) -> Option<Self::Begun>;
    fn after(begun: Self::Begun);
}

/// Wraps those of the functions that `library` calls, and returns whether each now is. `own` is one
/// that it defines.
///
/// # Safety
///
/// Each must take at most five integers or pointers, return a 32-bit integer, and never unwind.
pub unsafe fn wrap<W: Wrapper>(library: &Library, own: &CStr) -> [bool; FUNCTIONS] {
    let wrappers: [Function; FUNCTIONS] =
        [call::<W, 0>, call::<W, 1>, call::<W, 2>, call::<W, 3>, call::<W, 4>];
    let slots = imports(library, own, W::NAMES);
    std::array::from_fn(|at| {
        let Some(slot) = &slots[at] else { return false };
        let original = slot.get();
        // A slot that is not bound yet leads to the loader, which would overwrite it.
        let is_bound = symbol_at(original).flatten().is_some_and(|(_, start)| start == original);
        let known = || W::originals()[at].compare_exchange(0, original, SeqCst, SeqCst);
        // SAFETY: the caller's contract.
        is_bound
            && known().err().is_none_or(|known| known == original)
            && unsafe { slot.set(wrappers[at] as usize) }
    })
}

unsafe extern "C" fn call<W: Wrapper, const AT: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> c_int {
    let begun = panic::catch_unwind(|| W::before(AT));
    // SAFETY: the original was stored before its slot led here, and gets its caller's own arguments.
    let result = unsafe {
        mem::transmute::<usize, Function>(W::originals()[AT].load(SeqCst))(a, b, c, d, e)
    };
    if let Ok(Some(begun)) = begun {
        let _ = panic::catch_unwind(panic::AssertUnwindSafe(|| W::after(begun)));
    }
    result
}
