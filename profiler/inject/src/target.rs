//! Inspects a process through `/proc`. Nothing here affects the process.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::elf::gnu_hash;
use object::read::elf::{ElfFile64, Sym, VersionTable};
use object::{Object, ObjectSegment, ReadCache};

use crate::{Error, Root, is_in_a_container, permission};

const TORCH: &str = "/libtorch_python.so";
pub(crate) const LIBC: &[&str] = &["/libc.so", "/libc-2", "/ld-musl"];
/// The smallest page that a system has.
const PAGE: u64 = 4096;
/// These hold a library's layout and its build id, and the loader changes none of them.
const HEADER_BYTES: usize = 1024;
pub(crate) const HIDDEN: Error =
    Error::Unfit("its Python hides its functions, or has been replaced on disk");

/// A PyTorch process of this user's, or in a container that this user may look into.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// Its process id.
    pub pid: u32,
    /// Its command line.
    pub command: Vec<String>,
}

/// A Python process that has loaded torch, and is safe to inject into.
#[derive(Debug)]
pub struct Target {
    pub(crate) pid: u32,
    pub(crate) add_pending_call: u64,
    pub(crate) run_string: u64,
    /// An idle one runs no Python until its next cell, unless its event loop is woken.
    pub(crate) is_jupyter_kernel: bool,
    mappings: Vec<Mapping>,
}

#[derive(Debug)]
pub(crate) struct Mapping {
    pub addresses: Range<u64>,
    is_code: bool,
    offset: u64,
    pub path: String,
}

/// The PyTorch processes within this user's reach, except the workers of data loaders.
pub fn candidates() -> Vec<Candidate> {
    let describe = |pid: u32| {
        if !is_within_reach(pid)
            || status(pid, "Name")? == "pt_data_worker"
            || !has_torch(&mappings(pid).ok()?)
        {
            return None;
        }
        Some(Candidate { pid, command: command(pid).ok()? })
    };
    numbered("/proc").filter_map(describe).collect()
}

/// The processes in `/proc`, or the threads in a process's `task`.
pub(crate) fn numbered(folder: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

impl Target {
    /// Checks that the process is safe to inject into.
    pub fn inspect(pid: u32) -> Result<Self, Error> {
        let mappings = readable_mappings(pid)?;
        if !has_torch(&mappings) {
            return Err(Error::NotPyTorch);
        }
        let field = |name| status(pid, name).unwrap_or_default();
        let flaws = [
            (field("Tgid") != pid.to_string(), "that is a thread; give the id of its process"),
            (field("State").starts_with('T'), "it is stopped"),
            (field("x86_Thread_features").contains("shstk"), "it runs with a shadow stack"),
        ];
        if let Some((_, flaw)) = flaws.into_iter().find(|(holds, _)| *holds) {
            return Err(Error::Unfit(flaw));
        }
        let [Some(add_pending_call), Some(run_string)] =
            python_symbols(pid, &mappings, ["Py_AddPendingCall", "PyRun_SimpleString"])
        else {
            return Err(HIDDEN);
        };
        let starts_a_kernel = |word: &String| {
            let name = word.rsplit('/').next().unwrap_or_default().trim_end_matches(".py");
            ["ipykernel", "ipykernel_launcher"].contains(&name)
        };
        let is_jupyter_kernel = command(pid)?.iter().any(starts_a_kernel);
        Ok(Self { pid, add_pending_call, run_string, is_jupyter_kernel, mappings })
    }

    /// Whether a signal frame and a short call fit on the stack below `pointer`. The main stack
    /// grows, but one for signal handlers may lie in the heap.
    pub(crate) fn has_room_below(&self, pointer: u64) -> bool {
        const ROOM: u64 = 64 << 10;
        let above = self.mappings.iter().find(|mapping| mapping.addresses.end > pointer);
        above.is_some_and(|mapping| match &*mapping.path {
            "[stack]" => true,
            "" => mapping.addresses.start + ROOM <= pointer,
            _ => false,
        })
    }

    /// The address of these instructions in a mapping whose path holds one of `names`.
    pub(crate) fn find_code(&self, names: &[&str], wanted: &[u8]) -> Result<u64, Error> {
        let memory = File::open(format!("/proc/{}/mem", self.pid))?;
        let search = |mapping: &Mapping| {
            let pages = mapping.addresses.clone().step_by(PAGE as usize);
            pages.into_iter().find_map(|page| {
                let mut code = [0; PAGE as usize];
                memory.read_exact_at(&mut code, page).ok()?;
                Some(page + code.windows(wanted.len()).position(|bytes| bytes == wanted)? as u64)
            })
        };
        let is_named =
            |it: &&Mapping| it.is_code && names.iter().any(|name| it.path.contains(name));
        self.mappings
            .iter()
            .filter(is_named)
            .find_map(search)
            .ok_or(Error::Unfit("its C library was not found"))
    }
}

/// A field of a process's `status` file.
pub(crate) fn status(process: impl Display, field: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

/// A process's command line.
pub fn command(pid: u32) -> io::Result<Vec<String>> {
    let command = fs::read(format!("/proc/{pid}/cmdline"))?;
    Ok(String::from_utf8_lossy(&command).split_terminator('\0').map(str::to_owned).collect())
}

/// A container's users are its own, so there the system alone decides.
pub(crate) fn is_within_reach(pid: u32) -> bool {
    belongs_to_this_user(pid) || is_in_a_container(pid)
}

fn belongs_to_this_user(pid: u32) -> bool {
    let effective_user = |ids: String| ids.split('\t').nth(1).map(str::to_owned);
    status(pid, "Uid")
        .and_then(effective_user)
        .is_some_and(|user| Some(user) == status("self", "Uid").and_then(effective_user))
}

pub(crate) fn has_torch(mappings: &[Mapping]) -> bool {
    mappings.iter().any(|mapping| mapping.is_code && mapping.path.contains(TORCH))
}

pub(crate) fn mappings(pid: u32) -> io::Result<Vec<Mapping>> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.splitn(6, ' ').collect();
        let number = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = fields.first()?.split_once('-')?;
        Some(Mapping {
            addresses: number(start)?..number(end)?,
            is_code: fields.get(1)?.contains('x'),
            offset: number(fields.get(2)?)?,
            path: fields.get(5).unwrap_or(&"").trim_start().to_owned(),
        })
    };
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps"))?)
        .lines()
        .filter_map(parse)
        .collect())
}

/// The mappings of a process whose memory this one may read.
pub(crate) fn readable_mappings(pid: u32) -> Result<Vec<Mapping>, Error> {
    if !is_within_reach(pid) {
        return Err(Error::Unfit("it belongs to another user"));
    }
    mappings(pid).map_err(|error| refusal(pid, error))
}

pub(crate) fn refusal(pid: u32, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Error::Forbidden(permission::reason(pid)),
        _ => error.into(),
    }
}

/// The addresses of some of Python's symbols.
pub(crate) fn python_symbols<const N: usize>(
    pid: u32,
    mappings: &[Mapping],
    names: [&str; N],
) -> [Option<u64>; N] {
    let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let holds_python =
        |it: &&Mapping| program == Path::new(&it.path) || it.path.contains("/libpython3");
    symbols(pid, mappings.iter().filter(holds_python), names)
}

/// The addresses of exported symbols, in the file that has the first. A replaced file has
/// `(deleted)` in its path, and is not found.
pub(crate) fn symbols<'a, const N: usize>(
    pid: u32,
    files: impl Iterator<Item = &'a Mapping>,
    names: [&str; N],
) -> [Option<u64>; N] {
    let search = |mapping: &Mapping| {
        let contents = ReadCache::new(mapped_file(pid, mapping)?);
        let elf = ElfFile64::<object::Endianness, _>::parse(&contents).ok()?;
        let base =
            mapping.addresses.start.checked_sub(elf.segments().next()?.address() & !(PAGE - 1))?;
        let (endian, table) = (elf.endian(), elf.elf_dynamic_symbol_table());
        let (hashes, _) = elf.elf_section_table().gnu_hash(endian, &contents).ok()??;
        let address = |name: &str| {
            let (name, versions) = (name.as_bytes(), VersionTable::default());
            let (_, symbol) = hashes.find(endian, name, gnu_hash(name), None, table, &versions)?;
            (!symbol.is_undefined(endian)).then(|| base + symbol.st_value(endian))
        };
        Some(names.map(address)).filter(|addresses| addresses[0].is_some())
    };
    files.filter(|mapping| mapping.offset == 0).find_map(search).unwrap_or([None; N])
}

/// The file whose start a process has mapped.
fn mapped_file(pid: u32, mapping: &Mapping) -> Option<File> {
    // After a `chroot`, the map's paths begin with that of the new root.
    let (path, root) = (Path::new(&mapping.path), fs::read_link(format!("/proc/{pid}/root")).ok()?);
    let file = Root::of(pid).ok()?.open(path.strip_prefix(root).unwrap_or(path)).ok()?;
    // A mount may have covered it with another, whose addresses would crash the process. Where the
    // memory cannot be read, neither can a call be made.
    let (mut on_disk, mut loaded) = ([0; HEADER_BYTES], [0; HEADER_BYTES]);
    file.read_exact_at(&mut on_disk, 0).ok()?;
    let memory = File::open(format!("/proc/{pid}/mem"));
    let read = memory.and_then(|it| it.read_exact_at(&mut loaded, mapping.addresses.start));
    (read.is_err() || on_disk == loaded).then_some(file)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_not_the_one_in_memory_is_not_trusted() {
        let pid = std::process::id();
        let mut program = mappings(pid).unwrap().remove(0);
        assert!(mapped_file(pid, &program).is_some());
        program.path = "/bin/sh".to_owned();
        assert!(mapped_file(pid, &program).is_none());
    }
}
