//! Reads a spool while its processes write it, and deletes what it has read.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::PartName;
use crate::StreamId;
use crate::format::{Piece, Scanner};

/// The maximum for one stream in one poll, so that a busy process cannot starve the others.
const PIECES_PER_POLL: usize = 16;

/// Follows the streams of a spool from part to part.
#[derive(Debug)]
pub struct Follower {
    folder: PathBuf,
    streams: BTreeMap<StreamId, Position>,
}

#[derive(Debug)]
struct Position {
    part: PartName,
    scanner: Scanner<ReopenedFile>,
}

impl Follower {
    /// Follows every stream in the spool at `folder`.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), streams: BTreeMap::new() }
    }

    /// Some of what has been written since the last poll. Empty means that there is nothing more.
    pub fn poll(&mut self) -> io::Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        // Listing comes before reading: a later part then proves that an earlier one is whole.
        for listed in self.list()?.chunk_by(|a, b| a.stream == b.stream) {
            pieces.extend(self.poll_stream(listed)?);
        }
        Ok(pieces)
    }

    fn poll_stream(&mut self, listed: &[PartName]) -> io::Result<Vec<Piece>> {
        let (folder, stream) = (&self.folder, listed[0].stream);
        let start = || Position::new(folder, PartName { stream, number: 0 });
        let position = self.streams.entry(stream).or_insert_with(start);
        let mut pieces = Vec::new();
        while pieces.len() < PIECES_PER_POLL {
            if let Some(piece) = position.scanner.next_piece()? {
                pieces.push(piece);
                continue;
            }
            let part = position.part;
            if part.number == PartName::LAST {
                let _ = fs::remove_file(part.path_in(folder));
                self.streams.remove(&stream);
                break;
            }
            let Some(&later) = listed.iter().find(|other| **other > part) else { break };
            let _ = fs::remove_file(part.path_in(folder));
            // A listing can miss a file that was created while it was being made.
            let next = PartName { stream, number: part.number + 1 };
            let next = if next.path_in(folder).exists() { next } else { later };
            *position = Position::new(folder, next);
        }
        Ok(pieces)
    }

    fn list(&self) -> io::Result<Vec<PartName>> {
        let mut names: Vec<_> = fs::read_dir(&self.folder)?
            .filter_map(|entry| PartName::parse(entry.ok()?.file_name().to_str()?))
            .collect();
        names.sort_unstable();
        Ok(names)
    }
}

impl Position {
    fn new(folder: &Path, part: PartName) -> Self {
        let file = ReopenedFile { path: part.path_in(folder), offset: 0 };
        Self { part, scanner: Scanner::new(file) }
    }
}

/// A file that is open only while it is read, as a job may start more processes than a viewer may
/// have open files. A file that was removed to respect the spool's size cap reads as ended.
#[derive(Debug)]
struct ReopenedFile {
    path: PathBuf,
    offset: u64,
}

impl io::Read for ReopenedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
            opened => opened?,
        };
        let read = std::os::unix::fs::FileExt::read_at(&file, buffer, self.offset)?;
        self.offset += read as u64;
        Ok(read)
    }
}
