//! Two ways to read the process's memory: one that cannot fault, and one that is fast.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::Failure;

pub trait Memory {
    /// The bytes at `address`.
    fn bytes<const N: usize>(&self, address: usize) -> [u8; N];

    fn word(&self, address: usize) -> usize {
        usize::from_ne_bytes(self.bytes(address))
    }

    fn half_word(&self, address: usize) -> u32 {
        u32::from_ne_bytes(self.bytes(address))
    }

    fn byte(&self, address: usize) -> u8 {
        self.bytes::<1>(address)[0]
    }
}

/// Reads through the kernel, for calibration. A wrong address reads as zeros.
pub struct Checked(File);

impl Checked {
    pub fn open() -> Result<Self, Failure> {
        File::open("/proc/self/mem").map(Self).map_err(|error| format!("/proc/self/mem: {error}"))
    }

    /// The first word boundary within `limit` bytes of `start` that `fits`, as an offset.
    pub fn search(
        &self,
        start: usize,
        limit: usize,
        fits: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        (0..limit).step_by(size_of::<usize>()).find(|offset| fits(start + offset))
    }
}

impl Memory for Checked {
    fn bytes<const N: usize>(&self, address: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.0.read_exact_at(&mut bytes, address as u64).map_or([0; N], |()| bytes)
    }
}

/// Reads directly.
#[derive(Clone, Copy)]
pub struct Direct(());

impl Direct {
    /// # Safety
    ///
    /// Every address that is read through the result must be readable at that time.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

impl Memory for Direct {
    #[inline(always)]
    fn bytes<const N: usize>(&self, address: usize) -> [u8; N] {
        // SAFETY: the contract of `Direct::new`.
        unsafe { (address as *const [u8; N]).read() }
    }
}
