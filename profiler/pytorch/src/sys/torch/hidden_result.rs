//! C++ functions that return a class, such as a smart pointer, through a hidden argument.
//!
//! On x86-64 that argument is the first. On aarch64 it travels in `x8`, which Rust cannot name, so a
//! few instructions move it to the front and back. They jump on, and leave no frame to unwind.

#[cfg(target_arch = "aarch64")]
use std::arch::naked_asm;

/// Such a function, with the place for its result first. One with fewer arguments can be called with all.
#[cfg(not(target_arch = "aarch64"))]
type Function =
    unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, usize, usize) -> usize;

/// Such a function of the probe's.
pub trait Returning {
    /// Returns the first argument, which is the place for the result.
    ///
    /// # Safety
    ///
    /// The arguments must be those that its implementation says.
    unsafe fn call(arguments: [usize; 8]) -> usize;
}

unsafe extern "C-unwind" fn result_first<F: Returning>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    g: usize,
    h: usize,
) -> usize {
    // SAFETY: whoever gave out the address has seen to that.
    unsafe { F::call([a, b, c, d, e, f, g, h]) }
}

/// The address at which C++ can call `F`.
pub fn address<F: Returning>() -> usize {
    #[cfg(target_arch = "aarch64")]
    {
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn entry<F: Returning>() {
            naked_asm!(
                "mov x7, x6; mov x6, x5; mov x5, x4; mov x4, x3",
                "mov x3, x2; mov x2, x1; mov x1, x0; mov x0, x8",
                "b {}",
                sym result_first::<F>,
            )
        }
        entry::<F> as *const () as usize
    }
    #[cfg(not(target_arch = "aarch64"))]
    (result_first::<F> as Function as usize)
}

/// Calls a function of C++ with the arguments that a [`Returning`] was given.
///
/// # Safety
///
/// `function` must be one that takes them.
pub unsafe fn pass_on(function: usize, [a, b, c, d, e, f, g, h]: [usize; 8]) -> usize {
    #[cfg(target_arch = "aarch64")]
    {
        /// The function is its ninth argument, which lies on the stack.
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn exit(
            _: usize,
            _: usize,
            _: usize,
            _: usize,
            _: usize,
            _: usize,
            _: usize,
            _: usize,
            _: usize,
        ) -> usize {
            naked_asm!(
                "mov x8, x0; mov x0, x1; mov x1, x2; mov x2, x3",
                "mov x3, x4; mov x4, x5; mov x5, x6; mov x6, x7",
                "ldr x16, [sp]; br x16",
            )
        }
        // SAFETY: the caller's contract.
        unsafe { exit(a, b, c, d, e, f, g, h, function) }
    }
    #[cfg(not(target_arch = "aarch64"))]
    // SAFETY: the caller's contract.
    unsafe {
        std::mem::transmute::<usize, Function>(function)(a, b, c, d, e, f, g, h)
    }
}
