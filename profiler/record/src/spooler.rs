//! Compresses sealed batches into the spool's files, and keeps the spool under its cap.

use std::collections::VecDeque;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use dltop_trace::format::{FILE_HEADER, Packer};
use dltop_trace::spool::SegmentName;

use crate::stream::Sealed;

pub(crate) struct Spooler {
    folder: PathBuf,
    cap_bytes: u64,
    packer: Packer,
    /// The segments on disk and their sizes, oldest first.
    segments: VecDeque<(SegmentName, u64)>,
}

impl Spooler {
    pub fn new(folder: &Path, cap_bytes: u64) -> Self {
        let folder = folder.to_owned();
        Self { folder, cap_bytes, packer: Packer::default(), segments: VecDeque::new() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn write(&mut self, sealed: &Sealed) -> io::Result<()> {
        let name = SegmentName { stream: sealed.header.stream, segment: sealed.header.segment };
        let chunk = self.packer.pack(sealed.header, &sealed.batch)?;
        let known = self.segments.pop_back_if(|(newest, _)| *newest == name);
        // No file stays open: a program that closes all its descriptors could be given the number
        // again, and we would write into a file of its own.
        let mut options = OpenOptions::new();
        let mut file =
            options.append(true).create(known.is_none()).open(name.path_in(&self.folder))?;
        if known.is_none() {
            file.write_all(&FILE_HEADER)?;
        }
        let size = known.map_or(FILE_HEADER.len() as u64, |(_, size)| size);
        self.segments.push_back((name, size + chunk.size() as u64));
        chunk.write_to(&mut file)?;
        self.enforce_cap();
        Ok(())
    }

    /// Removes all that was written, for when nobody is left to read it.
    pub fn discard(&mut self) {
        while !self.segments.is_empty() {
            self.remove_oldest();
        }
    }

    fn enforce_cap(&mut self) {
        while self.segments.len() > 1
            && self.segments.iter().map(|(_, size)| size).sum::<u64>() > self.cap_bytes
        {
            self.remove_oldest();
        }
    }

    fn remove_oldest(&mut self) {
        if let Some((name, _)) = self.segments.pop_front() {
            let _ = fs::remove_file(name.path_in(&self.folder));
        }
    }
}
