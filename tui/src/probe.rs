//! The PyTorch probe, which is embedded in this binary and added to every Python that it starts.

use std::env;
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use dltop_trace::Home;

macro_rules! python_file {
    ($name:literal) => {
        ($name, include_bytes!(concat!("../../profiler/pytorch/python/", $name)))
    };
}

static FILES: &[(&str, &[u8])] = &[
    python_file!("sitecustomize.py"),
    python_file!("_dltop/__init__.py"),
    python_file!("_dltop/calibration.py"),
    python_file!("_dltop/cells.py"),
    python_file!("_dltop/collector.py"),
    python_file!("_dltop/compiler.py"),
    python_file!("_dltop/ending.py"),
    python_file!("_dltop/events.py"),
    python_file!("_dltop/groups.py"),
    python_file!("_dltop/methods.py"),
    python_file!("_dltop/native.py"),
    python_file!("_dltop/schemas.py"),
    ("libdltop_probe.so", include_bytes!(env!("DLTOP_PROBE"))),
];

/// Puts the probe first on `command`'s Python path. A Rust program is watched even if that fails.
pub fn add_to_python_path(command: &mut Command, home: &Home) {
    let paths = unpack(home).and_then(|folder| {
        let existing = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
        let paths = [folder].into_iter().chain(existing.iter().flat_map(env::split_paths));
        env::join_paths(paths).map_err(io::Error::other)
    });
    match paths {
        Ok(paths) => _ = command.env("PYTHONPATH", paths),
        Err(error) => crate::say(format_args!("PyTorch will not be watched: {error}")),
    }
}

/// A Python statement that loads the probe in `folder` on a new thread, and raises nothing. Both
/// paths are as the process knows them.
pub fn loading_statement(folder: &Path, home: &Path) -> io::Result<CString> {
    // In hexadecimal, no path can be mistaken for code.
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let path = |path: &Path| {
        format!("os.fsdecode(bytes.fromhex('{}'))", hex(path.as_os_str().as_encoded_bytes()))
    };
    let load = format!(
        "import os\n__name__, __file__ = '_dltop_loader', {}\n\
         with open(__file__, 'rb') as file:\n exec(compile(file.read(), __file__, 'exec'))\nattach({})",
        path(&folder.join("sitecustomize.py")),
        path(home),
    );
    let start = format!(
        "__import__('_thread').start_new_thread(exec, (bytes.fromhex('{}'), {{}}))",
        hex(load.as_bytes())
    );
    Ok(CString::new(format!("exec(\"try: {start}\\nexcept Exception: pass\", {{}})"))?)
}

/// Returns the folder of the probe's files, writing them first if they are missing.
pub fn unpack(home: &Home) -> io::Result<PathBuf> {
    // Prefer the cache folder, because the temporary folder often forbids loading code.
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let in_cache = cache.and_then(|cache| unpack_in(&cache.join("dltop")).ok());
    let elsewhere = || unpack_in_container(std::process::id()).map(|it| folder_in(&it));
    in_cache.or_else(|| unpack_in(home.path()).ok()).map_or_else(elsewhere, Ok)
}

/// Writes the files where a process in a container can load them. Returns the private folder that
/// holds theirs, as the process knows it.
pub fn unpack_in_container(pid: u32) -> io::Result<PathBuf> {
    dltop_inject::furnish(pid, |root, home| {
        let probe = folder_in(home);
        // The container may put a link anywhere, so each folder is looked up within its root.
        let beside = |path: &Path| {
            let parent = root.find(path.parent().unwrap_or(path))?;
            io::Result::Ok((parent, path.file_name().unwrap_or_default().to_owned()))
        };
        for folder in [&probe, &probe.join("_dltop")] {
            let (parent, name) = beside(folder)?;
            fs::create_dir_all(parent.path().join(name))?;
        }
        for &(name, bytes) in FILES {
            let path = probe.join(name);
            if !root.open(&path).is_ok_and(|file| holds(file, bytes)) {
                let (parent, name) = beside(&path)?;
                replace(&parent.path(), &name, bytes)?;
            }
        }
        Ok(())
    })
}

/// The probe's folder is named after its contents, so that versions never mix.
pub fn folder_in(parent: &Path) -> PathBuf {
    static HASH: LazyLock<u64> =
        LazyLock::new(|| BuildHasherDefault::<DefaultHasher>::new().hash_one(FILES));
    parent.join(format!("probe-{:016x}", *HASH))
}

fn unpack_in(parent: &Path) -> io::Result<PathBuf> {
    let folder = folder_in(parent);
    fs::create_dir_all(folder.join("_dltop"))?;
    dltop_inject::require_loadable(&folder)?;
    for &(name, bytes) in FILES {
        if !File::open(folder.join(name)).is_ok_and(|file| holds(file, bytes)) {
            replace(&folder, name.as_ref(), bytes)?;
        }
    }
    Ok(folder)
}

fn holds(file: File, bytes: &[u8]) -> bool {
    let mut held = Vec::new();
    file.take(bytes.len() as u64 + 1).read_to_end(&mut held).is_ok() && held == bytes
}

/// A running program may have the file mapped, so it is replaced and never rewritten.
fn replace(folder: &Path, name: &OsStr, bytes: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(bytes)?;
    draft.persist(folder.join(name))?;
    Ok(())
}
