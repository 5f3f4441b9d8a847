//! Writes a stream's chunks into one spool, and keeps the spool under its cap.

use std::collections::VecDeque;
use std::fs::{self, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use dltop_trace::StreamId;
use dltop_trace::format::Chunk;
use dltop_trace::spool::PartName;

/// The reader deletes a part only when the next exists, so about this much stays after being read.
const PART_BYTES: u64 = 64 << 10;

struct Part {
    number: u32,
    segment: u32,
    bytes: u64,
}

pub(crate) struct Spooler {
    folder: PathBuf,
    stream: StreamId,
    cap_bytes: u64,
    /// The part being written. Its file exists from the first write on.
    current: Part,
    /// The finished parts that may still be on disk, oldest first, and their total size.
    finished: VecDeque<Part>,
    finished_bytes: u64,
}

impl Spooler {
    /// Writes `stream` from its segment `segment` on.
    pub fn new(folder: &Path, stream: StreamId, segment: u32, cap_bytes: u64) -> Self {
        Self {
            folder: folder.to_owned(),
            stream,
            cap_bytes,
            current: Part { number: 0, segment, bytes: 0 },
            finished: VecDeque::new(),
            finished_bytes: 0,
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn write(&mut self, chunk: &Chunk) -> io::Result<()> {
        let segment = chunk.header.segment;
        if segment < self.current.segment {
            return Ok(());
        }
        // The cap removes whole segments, so no part holds two.
        if segment > self.current.segment && self.current.bytes > 0 {
            self.begin_part(self.current.number + 1)?;
        }
        self.current.segment = segment;
        // No file stays open: a program that closes all its descriptors could be given the number
        // again, and we would write into a file of its own.
        let is_new = self.current.bytes == 0;
        let path = self.path(self.current.number);
        chunk.write_to(&mut OpenOptions::new().append(true).create(is_new).open(path)?)?;
        self.current.bytes += chunk.size() as u64;
        if self.current.bytes >= PART_BYTES {
            self.begin_part(self.current.number + 1)?;
        }
        self.enforce_cap();
        Ok(())
    }

    /// Tells the reader that nothing more will come.
    pub fn end(&mut self) -> io::Result<()> {
        self.begin_part(PartName::LAST)
    }

    /// Removes all that was written, for when nobody is left to read it.
    pub fn discard(&self) {
        for part in self.finished.iter().chain([&self.current]) {
            let _ = fs::remove_file(self.path(part.number));
        }
    }

    fn begin_part(&mut self, number: u32) -> io::Result<()> {
        fs::File::create(self.path(number))?;
        let next = Part { number, segment: self.current.segment, bytes: 0 };
        self.finished_bytes += self.current.bytes;
        self.finished.push_back(std::mem::replace(&mut self.current, next));
        Ok(())
    }

    /// Forgets the parts that the reader has deleted. Then removes the oldest segments, while
    /// what is left is over the cap.
    fn enforce_cap(&mut self) {
        let mut removed_segment = None;
        while let Some(&Part { number, segment, bytes }) = self.finished.front() {
            let path = self.path(number);
            let is_over = self.finished_bytes + self.current.bytes > self.cap_bytes;
            if path.exists() {
                if is_over && segment < self.current.segment {
                    removed_segment = Some(segment);
                }
                if removed_segment != Some(segment) {
                    return;
                }
                let _ = fs::remove_file(path);
            }
            self.finished.pop_front();
            self.finished_bytes -= bytes;
        }
    }

    fn path(&self, number: u32) -> PathBuf {
        PartName { stream: self.stream, number }.path_in(&self.folder)
    }
}
