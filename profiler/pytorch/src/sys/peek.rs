//! Ways to read the process's memory: through the kernel, which cannot fault, and directly.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::unix::fs::FileExt;

use dltop_cpython::AddressSpace;
pub use dltop_cpython::Memory;

use super::Failure;
use super::os::page_bytes;

/// Reads through the kernel. A wrong address reads as zeros. A forked child must open its own, or it
/// would read its parent.
pub struct Checked(File);

impl Checked {
    pub fn open() -> Result<Self, Failure> {
        File::open("/proc/self/mem").map(Self).map_err(|error| format!("/proc/self/mem: {error}"))
    }
}

impl Memory for Checked {
    fn bytes<const N: usize>(&self, address: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.0.read_exact_at(&mut bytes, address as u64).map_or([0; N], |()| bytes)
    }
}

/// Fills `buffer` from `address` through the kernel. Returns `false` where a direct read would
/// fault, as past the end of a mapped file that has been cut short.
pub fn copy(address: usize, buffer: &mut [u8]) -> bool {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: buffer.len() };
    // SAFETY: the kernel writes within `buffer`, and checks the other address itself.
    let copied = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
    if copied < 0 && io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) {
        // Some sandboxes block that call. This one is several times slower.
        let memory = Checked::open();
        return memory.is_ok_and(|memory| memory.0.read_exact_at(buffer, address as u64).is_ok());
    }
    copied as usize == buffer.len()
}

/// Whether `address` lies in a mapped file or in shared memory.
pub fn is_mapped(address: usize) -> bool {
    const FILE_OR_SHARED: u64 = 1 << 61;
    // The kernel describes only a page that is present.
    if !copy(address, &mut [0]) {
        return true;
    }
    let mut entry = [0; 8];
    let read = |pages: File| pages.read_exact_at(&mut entry, (address / page_bytes() * 8) as u64);
    File::open("/proc/self/pagemap").and_then(read).is_ok()
        && u64::from_ne_bytes(entry) & FILE_OR_SHARED != 0
}

/// Reads directly, on one thread and for `'a`. It never leaves `sys`.
#[derive(Clone, Copy)]
pub struct Direct<'a>(PhantomData<&'a *const ()>);

impl Direct<'_> {
    /// # Safety
    ///
    /// Every address that is read through the result must be readable at that time.
    pub const unsafe fn new() -> Self {
        Self(PhantomData)
    }
}

impl Memory for Direct<'_> {
    #[inline(always)]
    fn bytes<const N: usize>(&self, address: usize) -> [u8; N] {
        // SAFETY: the contract of `Direct::new`.
        unsafe { (address as *const [u8; N]).read() }
    }
}

/// This process's memory, read through the kernel.
#[derive(Clone, Copy, Default)]
pub struct Own;

impl AddressSpace for Own {
    fn copy(&self, address: usize, buffer: &mut [u8]) -> bool {
        copy(address, buffer)
    }
}
