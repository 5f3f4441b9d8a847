//! The bytes that open every trace file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::error::{Cause, OpenError};
use super::scanner::Scanner;

/// The newest format that this release reads, and the one that it writes. It is incremented only
/// for a change that older readers would misread.
pub const FORMAT_VERSION: u32 = 1;

const MAGIC: [u8; 8] = *b"\x89DLTRACE";

/// The magic bytes and the format's version.
pub const FILE_HEADER: [u8; 12] = {
    let mut header = [0; 12];
    let (magic, version) = header.split_at_mut(MAGIC.len());
    magic.copy_from_slice(&MAGIC);
    version.copy_from_slice(&FORMAT_VERSION.to_le_bytes());
    header
};

/// Opens a trace file, positioned at its first chunk.
pub fn open(path: &Path) -> Result<Scanner<File>, OpenError> {
    open_stream(path, File::open(path).map_err(|error| OpenError::new(path, error))?)
}

/// As [`open`], for a trace that is being decompressed or piped. `name` appears in errors.
pub fn open_stream<R: Read>(name: &Path, mut stream: R) -> Result<Scanner<R>, OpenError> {
    let checked = read_header(&mut stream).map_err(Cause::from).and_then(|start| check(&start));
    checked
        .map(|damaged| Scanner::after_damage(stream, damaged))
        .map_err(|cause| OpenError::new(name, cause))
}

/// Whether a file that starts with these bytes is a trace, perhaps cut short or with one bad byte.
pub fn starts_a_trace(start: &[u8]) -> bool {
    MAGIC.starts_with(start) || start.len() >= MAGIC.len() && wrong_bytes(start) <= 1
}

fn wrong_bytes(start: &[u8]) -> u64 {
    MAGIC.iter().zip(start).filter(|(wanted, found)| wanted != found).count() as u64
}

fn read_header(file: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    file.take(FILE_HEADER.len() as u64).read_to_end(&mut start)?;
    Ok(start)
}

/// Validates a header, and returns the number of damaged bytes in it.
fn check(start: &[u8]) -> Result<u64, Cause> {
    if start.is_empty() {
        return Err(Cause::Empty);
    }
    if !starts_a_trace(start) {
        return Err(Cause::Foreign(recognise(start)));
    }
    let version = start.get(MAGIC.len()..).and_then(|bytes| bytes.try_into().ok());
    match version.map(u32::from_le_bytes) {
        None => Err(Cause::CutInHeader),
        // Versions fit one byte, so a larger number is the current version with a damaged byte.
        Some(version) if version > 0xff && version & 0xff == FORMAT_VERSION => Ok(1),
        Some(version) if version > FORMAT_VERSION => Err(Cause::Newer(version)),
        Some(_) => Ok(wrong_bytes(start)),
    }
}

fn recognise(start: &[u8]) -> &'static str {
    match start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start() {
        [0x1f, 0x8b, ..] => "it is compressed with gzip",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "it is compressed with zstd",
        [b'P', b'K', 3, 4, ..] => "it is a zip archive",
        [b'{' | b'[', ..] => "it looks like JSON",
        text if text.starts_with(b"version http") => "it is a Git LFS pointer",
        _ => "it does not start as one does",
    }
}
