//! The shared libraries of the process.

mod listing;
mod slots;
pub mod wrap;

use std::ffi::{CStr, CString, c_void};
use std::mem;

pub use listing::libraries_since;
pub use slots::slots;

use super::Failure;

/// A shared library that is loaded already.
pub struct Library(*mut c_void);

impl Library {
    /// The program and the libraries that it started with.
    pub fn process() -> Self {
        Self(libc::RTLD_DEFAULT)
    }

    /// The library `name`, from `folder` or wherever else torch found it.
    pub fn loaded(folder: &str, name: &str) -> Result<Self, Failure> {
        let open = |path: String| {
            let path = CString::new(path).ok()?;
            // SAFETY: the path is a C string, and with this flag no code is loaded or run.
            let handle =
                unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            (!handle.is_null()).then_some(Self(handle))
        };
        let found = open(format!("{folder}/{name}")).or_else(|| open(name.to_owned()));
        found.ok_or_else(|| format!("torch has not loaded {name}"))
    }

    /// The library in which an address lies.
    pub fn holding(address: usize) -> Result<Self, Failure> {
        // SAFETY: `dladdr` takes any address, and fills the struct in, for which zeros are valid. Its
        // path is a C string.
        let path = unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            (libc::dladdr(address as *const c_void, &mut found) != 0)
                .then(|| CStr::from_ptr(found.dli_fname).to_string_lossy())
        };
        Self::loaded("", &path.ok_or("a function lies in no library")?)
    }

    pub fn address(&self, symbol: &CStr) -> Option<usize> {
        // SAFETY: the handle is never closed, and the name is a C string.
        let address = unsafe { libc::dlsym(self.0, symbol.as_ptr()) };
        (!address.is_null()).then_some(address as usize)
    }

    /// # Safety
    ///
    /// `F` must be a function pointer with the signature that the symbol really has.
    pub unsafe fn function<F: Copy>(&self, symbol: &CStr) -> Result<F, Failure> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        let missing = || format!("the function {} is missing", symbol.to_string_lossy());
        let address = self.address(symbol).ok_or_else(missing)?;
        // SAFETY: the caller's contract.
        Ok(unsafe { mem::transmute_copy(&address) })
    }
}

/// `None` for an address in no library. Otherwise the exported symbol around it, if there is one, with
/// its start.
pub fn symbol_at(address: usize) -> Option<Option<(&'static CStr, usize)>> {
    // SAFETY: `dladdr` takes any address, and fills the struct in, for which zeros are valid. The name
    // lives as long as its library, and torch's are never unloaded.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(address as *const c_void, &mut found) != 0).then(|| {
            let name = (!found.dli_sname.is_null()).then(|| CStr::from_ptr(found.dli_sname));
            name.map(|name| (name, found.dli_saddr as usize))
        })
    }
}
