//! Saving a run as it is watched.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dltop_trace::format::{self, FILE_HEADER, Piece};

/// A trace being written.
///
/// It grows as `NAME.partial`, which is readable if dltop is killed, and replaces `NAME` only when
/// it is whole.
pub struct Saved {
    file: File,
    path: PathBuf,
    partial: Option<PathBuf>,
    has_chunks: bool,
}

impl Saved {
    pub fn create(path: &Path) -> Result<Self> {
        ensure!(!path.is_dir(), "cannot save to {}: it is a folder", path.display());
        // `-o train.py` is an easy slip.
        let is_named_so = path.extension().is_some_and(|extension| extension == "dltrace");
        let is_other = path.is_file()
            && fs::metadata(path)?.len() > 0
            && !is_named_so
            && format::open(path).is_err();
        ensure!(!is_other, "{} is not a dltop trace, so it was left as it is", path.display());
        // A device or a pipe must be written to, not replaced.
        let in_place = path.exists() && !path.is_file();
        let path = if path.is_file() { path.canonicalize()? } else { path.to_owned() };
        let partial = (!in_place).then(|| path.with_added_extension("partial"));
        let file = File::create(partial.as_ref().unwrap_or(&path));
        let file = file.and_then(|mut file| file.write_all(&FILE_HEADER).map(|()| file));
        let file = file.with_context(|| format!("cannot save to {}", path.display()))?;
        Ok(Self { file, path, partial, has_chunks: false })
    }

    pub fn write(&mut self, piece: &Piece) -> Result<()> {
        // Damage shows in the saved trace as a gap in the numbers of its events.
        let Piece::Chunk(chunk) = piece else { return Ok(()) };
        self.has_chunks = true;
        chunk.write_to(&mut self.file).with_context(|| self.failure())
    }

    pub fn finish(mut self) -> Result<()> {
        let Some(partial) = self.partial.take() else { return Ok(()) };
        let renamed = self.file.sync_all().and_then(|()| fs::rename(partial, &self.path));
        renamed.with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot save to {}", self.path.display())
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        if let Some(partial) = self.partial.as_ref().filter(|_| !self.has_chunks) {
            let _ = fs::remove_file(partial);
        }
    }
}
