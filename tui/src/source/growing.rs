//! A folder of traces that are still being written, as by the machines of one job.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::mem;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dltop_import::{is_partial, native_traces};
use dltop_trace::StreamId;
use dltop_trace::format::{Piece, Scanner};

use super::Source;

/// Shared storage is slow to list, and shows another machine's writes only when a file is opened.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The maximum for one file in one poll, so that a long one cannot starve the others.
const PIECES_PER_POLL: usize = 64;
/// A live job writes every second, and storage may show that a minute late.
const MAX_SILENCE: Duration = Duration::from_secs(120);
/// Files whose times are this old were left by a killed job, unless they are seen to grow.
const OLD: Duration = Duration::from_secs(600);
const GROWTH_TEST: Duration = Duration::from_millis(1200);

#[derive(Default)]
struct Tail {
    inode: u64,
    offset: u64,
    /// `--max-size` writes a file anew, with the record that opens its session.
    skips_opening: bool,
}

pub struct Growing {
    folder: PathBuf,
    tails: BTreeMap<String, Tail>,
    last_growth: Instant,
    next_poll: Option<Instant>,
}

impl Growing {
    /// `None` unless the paths are one folder, in which some trace is being written.
    pub fn of(paths: &[PathBuf]) -> Option<Self> {
        let [folder] = paths else { return None };
        let partial =
            Vec::from_iter(native_traces(folder).ok()?.into_values().filter(|it| is_partial(it)));
        let files = || partial.iter().filter_map(|path| path.metadata().ok());
        let is_old = |it: std::fs::Metadata| {
            it.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > OLD))
        };
        let grows = || {
            let size = || files().map(|file| file.len()).sum::<u64>();
            let before = size();
            std::thread::sleep(GROWTH_TEST);
            size() != before
        };
        let now = Instant::now();
        let growing = Self {
            folder: folder.clone(),
            tails: BTreeMap::new(),
            last_growth: now,
            next_poll: Some(now),
        };
        (!partial.is_empty() && (!files().all(is_old) || grows())).then_some(growing)
    }
}

impl Tail {
    fn read(&mut self, path: &Path, pieces: &mut Vec<Piece>) -> io::Result<()> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        if mem::replace(&mut self.inode, metadata.ino()) != metadata.ino()
            || metadata.len() < self.offset
        {
            self.skips_opening |= mem::take(&mut self.offset) > 0;
        }
        file.seek(SeekFrom::Start(self.offset))?;
        let mut scanner = Scanner::new(&file);
        for _ in 0..PIECES_PER_POLL {
            let Some(piece) = scanner.next_piece()? else { break };
            let is_of_session =
                matches!(&piece, Piece::Chunk(it) if it.header.stream == StreamId::SESSION);
            if !(is_of_session && mem::take(&mut self.skips_opening)) {
                pieces.push(piece);
            }
        }
        self.offset = (&file).stream_position()? - scanner.leftover_bytes();
        Ok(())
    }
}

impl Source for Growing {
    fn poll(&mut self) -> Result<Option<Vec<Piece>>> {
        let (Some(due), mut pieces) = (self.next_poll, Vec::new()) else { return Ok(None) };
        if Instant::now() < due {
            return Ok(Some(pieces));
        }
        let cannot_read = |path: &Path| format!("cannot read {}", path.display());
        let traces = native_traces(&self.folder).with_context(|| cannot_read(&self.folder))?;
        // A compressed trace is of an earlier run.
        for (name, path) in traces.iter().filter(|(name, _)| !name.contains(".dltrace.")) {
            match self.tails.entry(name.clone()).or_default().read(path, &mut pieces) {
                // It has been given its final name since the listing.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                read => read.with_context(|| cannot_read(path))?,
            }
        }
        if pieces.is_empty() {
            let is_written = traces.values().any(|path| is_partial(path));
            let goes_on = is_written && self.last_growth.elapsed() < MAX_SILENCE;
            self.next_poll = goes_on.then(|| Instant::now() + POLL_INTERVAL);
        } else {
            self.last_growth = Instant::now();
        }
        Ok(Some(pieces))
    }

    fn leave(&mut self) {
        self.next_poll = None;
    }
}
