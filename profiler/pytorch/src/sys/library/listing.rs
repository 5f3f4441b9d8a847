//! Lists the libraries that the process has loaded.

use std::ffi::{CStr, c_int, c_void};

struct Listing {
    loads: u64,
    paths: Vec<String>,
}

/// The loader's count of the libraries that it has ever added, and the path of each that is loaded.
/// There are no paths if the count is still `loads`. It takes the loader's lock.
pub fn libraries_since(loads: u64) -> (u64, Vec<String>) {
    let mut listing = Listing { loads, paths: Vec::new() };
    // SAFETY: `list` has the callback's signature, and takes its argument for a `Listing`.
    unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut listing).cast()) };
    (listing.loads, listing.paths)
}

unsafe extern "C" fn list(
    library: *mut libc::dl_phdr_info,
    _: usize,
    listing: *mut c_void,
) -> c_int {
    // SAFETY: the loader passes a filled struct whose name is a C string, and our own argument.
    let (library, name, listing) = unsafe {
        (&*library, CStr::from_ptr((*library).dlpi_name), &mut *listing.cast::<Listing>())
    };
    if listing.paths.is_empty() && listing.loads == library.dlpi_adds {
        return 1;
    }
    listing.loads = library.dlpi_adds;
    listing.paths.push(name.to_string_lossy().into_owned());
    0
}
