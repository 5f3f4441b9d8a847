//! Saving a run as it is watched.

mod cap;
mod dropped;
mod shelf;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dltop_trace::format::{self, FILE_HEADER, Piece};

use self::cap::Cap;
use crate::cli::Saving;
use crate::{say, whole_file};

/// A trace being written.
///
/// It grows as `NAME.partial`, which is readable if dltop is killed, and replaces `NAME` only when
/// it is whole.
pub struct Saved {
    file: File,
    path: PathBuf,
    partial: Option<PathBuf>,
    cap: Option<Cap>,
    has_chunks: bool,
}

impl Saved {
    /// The trace that the flags ask for, if any.
    pub fn asked_for(flags: &Saving) -> Result<Option<Self>> {
        let Some(path) = &flags.output else { return Ok(None) };
        let can_be_capped = flags.max_size.is_none() || !whole_file::is_a_stream(path);
        ensure!(can_be_capped, "--max-size needs a plain file, and {} is none", path.display());
        let mut saved = Self::create(path)?;
        saved.cap = flags.max_size.map(Cap::new);
        Ok(Some(saved))
    }

    pub fn create(path: &Path) -> Result<Self> {
        let cannot = || format!("cannot save to {}", path.display());
        let is_a_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!is_a_folder, "{}: it is a folder", cannot());
        ensure!(path != "-", "cannot save to standard output, which is the command's: name a file");
        // `-o train.py` is an easy slip.
        let is_named_so = path.extension().is_some_and(|extension| extension == "dltrace");
        let is_other = holds_something(path) && !is_named_so && format::open(path).is_err();
        ensure!(!is_other, "{} is not a dltop trace, so it was left as it is", path.display());
        let path = if path.is_symlink() && path.is_file() { &path.canonicalize()? } else { path };
        let (file, partial) = match whole_file::is_a_stream(path) {
            true => File::create(path).map(|file| (file, None)),
            false => create_partial(path).map(|(file, partial)| (file, Some(partial))),
        }
        .with_context(cannot)?;
        let mut saved = Self { file, path: path.to_owned(), partial, cap: None, has_chunks: false };
        saved.file.write_all(&FILE_HEADER).with_context(cannot)?;
        Ok(saved)
    }

    pub fn write(&mut self, piece: &Piece) -> Result<()> {
        // Damage shows in the saved trace as a gap in the numbers of its events.
        let Piece::Chunk(chunk) = piece else { return Ok(()) };
        self.has_chunks = true;
        match self.cap.as_mut().zip(self.partial.as_ref()) {
            Some((cap, partial)) => cap.append(chunk, &mut self.file, partial),
            None => chunk.write_to(&mut self.file).map_err(Into::into),
        }
        .with_context(|| self.failure())
    }

    pub fn finish(mut self) -> Result<()> {
        let path = self.path.clone();
        self.move_to(&path)
    }

    /// Finishes the trace of a command that failed or ran no op.
    pub fn finish_without_replacing(mut self, has_ops: bool) -> Result<()> {
        if !holds_something(&self.path) {
            return self.finish();
        }
        let why = if has_ops { "failed" } else { "ran no op" };
        let left = format!("the command {why}, so {} was left as it is", self.path.display());
        if has_ops {
            let aside = self.path.with_added_extension("failed");
            self.move_to(&aside)?;
            say(format_args!("{left}; this run is in {}", aside.display()));
        } else {
            self.has_chunks = false;
            say(left);
        }
        Ok(())
    }

    fn move_to(&mut self, path: &Path) -> Result<()> {
        let Some(partial) = &self.partial else { return Ok(()) };
        let moved = self.file.sync_all().and_then(|()| fs::rename(partial, path));
        moved.with_context(|| self.failure())?;
        self.partial = None;
        Ok(())
    }

    fn failure(&self) -> String {
        let so_far = self.partial.iter().map(|it| format!(" (the start is in {})", it.display()));
        format!("cannot save to {}{}", self.path.display(), so_far.collect::<String>())
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        if let Some(partial) = self.partial.as_ref().filter(|_| !self.has_chunks) {
            let _ = fs::remove_file(partial);
        }
    }
}

fn holds_something(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
}

/// One that exists is another dltop's, or all that is left of a run whose dltop was killed.
fn create_partial(path: &Path) -> io::Result<(File, PathBuf)> {
    let mut partial = path.with_added_extension("partial");
    for number in 2_u32.. {
        match File::create_new(&partial) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                partial = path.with_added_extension(format!("{number}.partial"));
            }
            created => {
                let file = created?;
                if let Ok(earlier) = path.metadata() {
                    // Not every file system has permissions.
                    let _ = file.set_permissions(earlier.permissions());
                }
                return Ok((file, partial));
            }
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}
