//! The PyTorch probe, which this binary carries and offers to every Python that it starts.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use dltop_trace::Home;

macro_rules! python_file {
    ($name:literal) => {
        ($name, include_bytes!(concat!("../../profiler/pytorch/python/", $name)))
    };
}

static FILES: [(&str, &[u8]); 6] = [
    python_file!("sitecustomize.py"),
    python_file!("_dltop/__init__.py"),
    python_file!("_dltop/calibration.py"),
    python_file!("_dltop/native.py"),
    python_file!("_dltop/schemas.py"),
    ("libdltop_probe.so", include_bytes!(env!("DLTOP_PROBE"))),
];

/// Puts the probe first on `command`'s Python path. A Rust program is watched even if that fails.
pub fn offer_to(command: &mut Command, home: &Home) {
    // The cache comes first because code often may not be loaded from the temporary folder.
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let in_cache = cache.and_then(|cache| unpack(&cache.join("dltop")).ok());
    let paths = in_cache.map_or_else(|| unpack(home.path()), Ok).and_then(|folder| {
        let existing = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
        let paths = [folder].into_iter().chain(existing.iter().flat_map(env::split_paths));
        env::join_paths(paths).map_err(io::Error::other)
    });
    match paths {
        Ok(paths) => _ = command.env("PYTHONPATH", paths),
        Err(error) => crate::say(format_args!("PyTorch will not be watched: {error}")),
    }
}

/// Writes the files to a folder named after their contents, so that versions never mix.
fn unpack(parent: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    FILES.hash(&mut hasher);
    let folder = parent.join(format!("probe-{:016x}", hasher.finish()));
    fs::create_dir_all(folder.join("_dltop"))?;
    for (name, bytes) in FILES {
        let path = folder.join(name);
        if fs::read(&path).ok().as_deref() != Some(bytes) {
            // A running program may have the file mapped, so it is replaced and never rewritten.
            let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
            draft.write_all(bytes)?;
            draft.persist(path)?;
        }
    }
    Ok(folder)
}
