//! Reads a spool while its processes write it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::SegmentName;
use crate::StreamId;
use crate::format::{Piece, Scanner};

/// A stream's share of one poll, so that a busy process cannot starve the others.
const PIECES_PER_POLL: usize = 16;

/// Follows the streams of a spool from segment to segment.
#[derive(Debug)]
pub struct Follower {
    folder: PathBuf,
    only_from: Option<SegmentName>,
    streams: BTreeMap<StreamId, Position>,
}

#[derive(Debug)]
struct Position {
    segment: u32,
    scanner: Scanner<Reopening>,
}

impl Follower {
    /// Follows every stream in the spool at `folder`, from its oldest segment.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), only_from: None, streams: BTreeMap::new() }
    }

    /// Follows one stream, from the segment `first`.
    pub fn of_one(folder: &Path, first: SegmentName) -> Self {
        Self { only_from: Some(first), ..Self::new(folder) }
    }

    /// Some of what has been written since the last poll. Empty means that there is nothing more.
    pub fn poll(&mut self) -> io::Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        // Listing comes before reading: a later segment then proves that an earlier one is whole.
        for segments in self.list()?.chunk_by(|a, b| a.stream == b.stream) {
            let enough = pieces.len() + PIECES_PER_POLL;
            for &name in segments {
                let start = || Position::new(&self.folder, name);
                let position = self.streams.entry(name.stream).or_insert_with(start);
                if name.segment > position.segment {
                    *position = start();
                }
                while name.segment == position.segment && pieces.len() < enough {
                    let Some(piece) = position.scanner.next_piece()? else { break };
                    pieces.push(piece);
                }
                if pieces.len() == enough {
                    break;
                }
            }
        }
        Ok(pieces)
    }

    fn list(&self) -> io::Result<Vec<SegmentName>> {
        let wanted = |name: &SegmentName| {
            self.only_from.is_none_or(|first| first.stream == name.stream && first <= *name)
        };
        let mut names: Vec<_> = fs::read_dir(&self.folder)?
            .filter_map(|entry| SegmentName::parse(entry.ok()?.file_name().to_str()?))
            .filter(wanted)
            .collect();
        names.sort_unstable();
        Ok(names)
    }
}

impl Position {
    fn new(folder: &Path, name: SegmentName) -> Self {
        let file = Reopening { path: name.path_in(folder), offset: 0 };
        Self { segment: name.segment, scanner: Scanner::new(file) }
    }
}

/// A file that is open only while it is read, as a job may start more processes than a viewer may
/// have open files. One that the cap has removed reads as ended.
#[derive(Debug)]
struct Reopening {
    path: PathBuf,
    offset: u64,
}

impl io::Read for Reopening {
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
