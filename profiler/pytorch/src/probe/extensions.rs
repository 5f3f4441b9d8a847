//! Notices C++ extensions that take tensors from Python directly: no op shows what they read.

use std::fs::File;
use std::sync::{Mutex, MutexGuard};

use foldhash::HashSet;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSymbol, ReadCache};

use super::lock::{assert_unlocked, lock};
use crate::sys::libraries_since;

/// What such an extension needs of `libtorch_python.so`.
const SIGNS: [&str; 2] = ["THPVariableClass", "type_casterIN2at6Tensor"];

/// It takes tensors through DLPack's table of C functions, which leaves no such sign.
const TVM_FFI: &str = "/tvm_ffi/";

pub struct Extensions {
    /// The folders of torch's own libraries, each with a slash at its end.
    torch_folders: Vec<String>,
    checked: Mutex<Checked>,
}

/// What is known of the libraries so far.
#[derive(Default)]
pub struct Checked {
    /// The loader's count of the libraries that it has added.
    loads: u64,
    paths: HashSet<String>,
    has_extension: bool,
}

impl Extensions {
    pub fn new(torch_folder: &str) -> Self {
        let mut torch_folders = vec![format!("{torch_folder}/")];
        torch_folders
            .extend(torch_folder.strip_suffix("torch").map(|it| format!("{it}functorch/")));
        Self { torch_folders, checked: Mutex::default() }
    }

    /// Whether one is loaded. It parses each new library, so no lock may be held.
    pub fn any(&self) -> bool {
        assert_unlocked();
        let checked = self.lock();
        if checked.has_extension {
            return true;
        }
        let (loads, mut new) = libraries_since(checked.loads);
        new.retain(|path| self.may_be_extension(path) && !checked.paths.contains(path));
        drop(checked);

        let is_found = new.iter().any(|it| it.contains(TVM_FFI) || takes_tensors(it) == Some(true));
        let mut checked = self.lock();
        checked.loads = loads;
        checked.paths.extend(new);
        checked.has_extension |= is_found;
        checked.has_extension
    }

    pub fn lock(&self) -> MutexGuard<'_, Checked> {
        lock(&self.checked)
    }

    fn may_be_extension(&self, path: &str) -> bool {
        !self.torch_folders.iter().any(|folder| path.starts_with(folder))
            && path.rsplit('/').next().is_some_and(|name| !name.starts_with("lib"))
    }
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
