//! Notices C++ extensions that take tensors from Python directly: no op shows what they read.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;

use foldhash::HashSet;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSymbol, ReadCache};

/// What such an extension needs of `libtorch_python.so`.
const SIGNS: [&str; 2] = ["THPVariableClass", "type_casterIN2at6Tensor"];

/// It takes tensors through DLPack's table of C functions, which leaves no such sign.
const TVM_FFI: &str = "/tvm_ffi/";

#[derive(Default)]
pub struct Extensions {
    /// The loader's count of libraries that it has added.
    loads: u64,
    looked_at: HashSet<String>,
    found: bool,
}

impl Extensions {
    /// Whether one is loaded. Torch's own libraries are none.
    pub fn any(&mut self, torch_folder: &str) -> bool {
        if self.found {
            return true;
        }
        let mut listing = Listing { loads: self.loads, paths: Vec::new() };
        // SAFETY: `list` has the callback's signature, and takes its argument for a `Listing`.
        unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut listing).cast()) };
        self.loads = listing.loads;
        let functorch =
            torch_folder.strip_suffix("torch").map(|parent| format!("{parent}functorch/"));
        let is_foreign = |path: &String| {
            let is_torchs =
                path.strip_prefix(torch_folder).is_some_and(|rest| rest.starts_with('/'))
                    || functorch.as_ref().is_some_and(|folder| path.starts_with(folder));
            !is_torchs && path.rsplit('/').next().is_some_and(|name| !name.starts_with("lib"))
        };
        let mut new = listing
            .paths
            .into_iter()
            .filter(is_foreign)
            .filter(|path| self.looked_at.insert(path.clone()));
        self.found = new.any(|path| path.contains(TVM_FFI) || takes_tensors(&path) == Some(true));
        self.found
    }
}

struct Listing {
    loads: u64,
    paths: Vec<String>,
}

/// Lists the libraries, unless none has been added since the last time.
unsafe extern "C" fn list(
    library: *mut libc::dl_phdr_info,
    _: usize,
    listing: *mut c_void,
) -> c_int {
    // SAFETY: the loader passes a filled struct whose name is a C string, and our own argument.
    let (library, name, listing) = unsafe {
        (&*library, CStr::from_ptr((*library).dlpi_name), &mut *listing.cast::<Listing>())
    };
    if listing.paths.is_empty()
        && std::mem::replace(&mut listing.loads, library.dlpi_adds) == library.dlpi_adds
    {
        return 1;
    }
    listing.paths.push(name.to_string_lossy().into_owned());
    0
}

fn takes_tensors(path: &str) -> Option<bool> {
    let contents = ReadCache::new(File::open(path).ok()?);
    let elf = ElfFile64::<object::Endianness, _>::parse(&contents).ok()?;
    let mut needed = elf
        .dynamic_symbols()
        .filter(ObjectSymbol::is_undefined)
        .filter_map(|symbol| symbol.name().ok());
    Some(needed.any(|name| SIGNS.iter().any(|sign| name.contains(sign))))
}
