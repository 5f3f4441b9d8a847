//! Sends a library's calls of a function elsewhere, by changing its global offset table.

use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering};

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Object, ObjectSegment, ObjectSymbol, ObjectSymbolTable, ReadCache, RelocationTarget};

use super::Library;
use crate::sys::os::page_bytes;

/// A place in a library's global offset table.
pub struct Slot {
    address: usize,
    read_only: bool,
}

/// The slots through which `library` calls the functions `names`. `own` is one that it defines.
pub fn slots<const N: usize>(
    library: &Library,
    own: &CStr,
    names: [&CStr; N],
) -> Option<[Slot; N]> {
    let found = find(library, own, names, true)?.into_iter().collect::<Option<Vec<_>>>();
    found?.try_into().ok()
}

/// The same for functions of other libraries, each of which it may not call at all.
pub fn imports<const N: usize>(
    library: &Library,
    own: &CStr,
    names: [&CStr; N],
) -> [Option<Slot>; N] {
    find(library, own, names, false).unwrap_or([const { None }; N])
}

fn find<const N: usize>(
    library: &Library,
    own: &CStr,
    names: [&CStr; N],
    may_be_own: bool,
) -> Option<[Option<Slot>; N]> {
    let function = library.address(own)?;
    // SAFETY: `dladdr` fills the struct in, for which zeros are valid, and its path is a C string
    // that lives as long as the library.
    let (path, start) = unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(function as *const _, &mut library) == 0 {
            return None;
        }
        (CStr::from_ptr(library.dli_fname).to_str().ok()?, library.dli_fbase as usize)
    };
    let contents = ReadCache::new(std::fs::File::open(path).ok()?);
    let elf = ElfFile64::<object::Endianness, _>::parse(&contents).ok()?;
    let (symbols, endian) = (elf.dynamic_symbol_table()?, elf.endian());
    // A library need not be linked to start at zero, and torch's for aarch64 is not.
    let linked_start = elf.segments().next()?.address() as usize & !(page_bytes() - 1);
    let base = start.checked_sub(linked_start)?;
    // This fails if the file has been replaced since it was loaded. Each name is a read from the
    // file, so addresses are compared first.
    let mut candidates = symbols.symbols().filter(|it| base + it.address() as usize == function);
    candidates.find(|it| it.name_bytes() == Ok(own.to_bytes()))?;
    let targets = names.map(|name| {
        let mut named = symbols.symbols().filter(|it| may_be_own || it.is_undefined());
        Some(RelocationTarget::Symbol(
            named.find(|it| it.name_bytes() == Ok(name.to_bytes()))?.index(),
        ))
    });
    let mut offsets = [None; N];
    // A function whose address is also taken has two slots. Calls go through the later one.
    for (offset, relocation) in elf.dynamic_relocations()? {
        if let Some(at) = targets.iter().position(|&it| it == Some(relocation.target())) {
            offsets[at] = Some(offset);
        }
    }
    let slot = |offset: u64| {
        // The loader protects whole pages only, so the last part of this segment stays writable.
        let read_only = elf.elf_program_headers().iter().any(|segment| {
            let end =
                (segment.p_vaddr(endian) + segment.p_memsz(endian)) & !(page_bytes() as u64 - 1);
            segment.p_type(endian) == object::elf::PT_GNU_RELRO
                && (segment.p_vaddr(endian)..end).contains(&offset)
        });
        Slot { address: base + offset as usize, read_only }
    };
    Some(offsets.map(|offset| offset.map(slot)))
}

impl Slot {
    /// Where the calls go now.
    pub fn get(&self) -> usize {
        // SAFETY: the slot is an aligned word of a library that is never unloaded.
        unsafe { (self.address as *const usize).read_volatile() }
    }

    /// Sends the calls to `function`. Returns whether it could.
    ///
    /// # Safety
    ///
    /// It must be a function with the signature of the one that it replaces.
    pub unsafe fn set(&self, function: usize) -> bool {
        let page = (self.address & !(page_bytes() - 1)) as *mut libc::c_void;
        // SAFETY: the page is the library's table, and it gets back the protection that it had.
        let protect = |access| !self.read_only || unsafe { libc::mprotect(page, 1, access) } == 0;
        if !protect(libc::PROT_READ | libc::PROT_WRITE) {
            return false;
        }
        // SAFETY: the slot is an aligned, writable word that holds a function of this signature.
        unsafe { AtomicUsize::from_ptr(self.address as *mut usize) }
            .store(function, Ordering::Release);
        protect(libc::PROT_READ);
        true
    }
}
