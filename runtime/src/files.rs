//! Reading files in a way that dltop sees.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path};
use std::time::Instant;

use dltop_trace::{IdentityHasher, LoadCause};

use crate::events::{self, Loaded};
use crate::{Error, Result};

/// The bytes of a file. dltop records the load, and so can tell when it repeats.
#[track_caller]
pub fn read_file(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    read_for("read_file", path.as_ref())
}

#[track_caller]
pub(crate) fn read_for(op: &'static str, path: &Path) -> Result<Vec<u8>> {
    let started = Instant::now();
    let (bytes, version) = match read(path) {
        Ok(read) => read,
        Err(error) => {
            return Err(Error::new(op, &[], format!("cannot read {}: {error}", path.display())));
        }
    };
    let whole = path::absolute(path).unwrap_or_else(|_| path.into());
    let resource = &whole.to_string_lossy();
    let duration = started.elapsed();
    events::loaded(&Loaded {
        resource,
        version,
        bytes: bytes.len() as u64,
        cause: LoadCause::Read,
        duration,
    });
    Ok(bytes)
}

/// Returns the file's bytes, and a version number that changes when the file does.
fn read(path: &Path) -> io::Result<(Vec<u8>, u64)> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let metadata = file.metadata()?;
    file.read_to_end(&mut bytes)?;
    let facts =
        [metadata.len() as i64, metadata.ino() as i64, metadata.mtime(), metadata.mtime_nsec()];
    Ok((
        bytes,
        IdentityHasher::new("file").text(bytemuck::cast_slice(&facts)).finish().to_bits() as u64,
    ))
}
