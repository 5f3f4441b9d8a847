//! CUPTI's activity records. Each version in `cupti_activity.h` since CUDA 11 only appends fields.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use crate::sys::library::Library;

const MEMCPY: u32 = 1;
const MEMSET: u32 = 2;
/// The kind `KERNEL` would make kernels run one at a time.
const CONCURRENT_KERNEL: u32 = 10;
const MEMCPY_BETWEEN_DEVICES: u32 = 22;

pub const KINDS: [u32; 4] = [CONCURRENT_KERNEL, MEMCPY, MEMSET, MEMCPY_BETWEEN_DEVICES];

/// Something that a device has run.
pub struct Activity {
    pub work: Work,
    pub correlation: u32,
    pub device: u32,
    pub stream: u32,
    /// By CUPTI's clock. They are 0 if they were lost.
    pub start_ns: u64,
    pub end_ns: u64,
}

#[derive(PartialEq, Eq, Hash)]
pub enum Work {
    /// With its mangled name.
    Kernel(CString),
    /// With CUPTI's codes for its direction, and for the kinds of memory that it reads and writes.
    Copy([u8; 3]),
    Fill,
}

impl Activity {
    /// # Safety
    ///
    /// `record` must come from `cuptiActivityGetNextRecord`, in a buffer that is still alive.
    pub(super) unsafe fn read(record: *const u8) -> Option<Self> {
        // SAFETY: the caller's contract. A record starts with its kind, and each kind has these fields.
        unsafe {
            let number = |offset| record.add(offset).cast::<u32>().read_unaligned();
            let time = |offset| record.add(offset).cast::<u64>().read_unaligned();
            let copy = || Work::Copy(record.add(4).cast::<[u8; 3]>().read());
            let (work, device, correlation) = match number(0) {
                CONCURRENT_KERNEL => {
                    let name = record.add(104).cast::<*const c_char>().read_unaligned();
                    let name = if name.is_null() { c"(kernel)" } else { CStr::from_ptr(name) };
                    (Work::Kernel(name.into()), 40, 92)
                }
                MEMCPY => (copy(), 32, 44),
                MEMSET => (Work::Fill, 32, 44),
                MEMCPY_BETWEEN_DEVICES => (copy(), 32, 60),
                _ => return None,
            };
            Some(Self {
                work,
                correlation: number(correlation),
                device: number(device),
                stream: number(device + 8),
                start_ns: time(16),
                end_ns: time(24),
            })
        }
    }
}

impl Work {
    /// Its name, as `torch.profiler` gives it.
    pub fn name(&self) -> String {
        match self {
            Self::Kernel(name) => demangle(name).unwrap_or_else(|| name.to_string_lossy().into()),
            &Self::Copy([direction, from, to]) => {
                let direction = match direction {
                    1 => "HtoD",
                    2 => "DtoH",
                    8 => "DtoD",
                    9 => "HtoH",
                    10 => "PtoP",
                    _ => "other",
                };
                let [from, to] = [from, to].map(|memory| match memory {
                    1 => "Pageable",
                    2 => "Pinned",
                    3 | 6 => "Device",
                    5 | 7 => "Managed",
                    _ => "Unknown",
                });
                format!("Memcpy {direction} ({from} -> {to})")
            }
            Self::Fill => "Memset (Device)".to_owned(),
        }
    }
}

/// Asks the C++ library that torch has loaded.
fn demangle(name: &CStr) -> Option<String> {
    type Demangle =
        unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;
    // Any other name could be taken for that of a type.
    name.to_bytes().strip_prefix(b"_Z")?;
    let library = Library::loaded("", "libstdc++.so.6").ok()?;
    // SAFETY: that is its signature in `cxxabi.h`. It returns null, or a C string from `malloc`.
    unsafe {
        let demangle: Demangle = library.function(c"__cxa_demangle").ok()?;
        let text = demangle(name.as_ptr(), ptr::null_mut(), ptr::null_mut(), &mut 0);
        let plain = (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        libc::free(text.cast());
        plain
    }
}
