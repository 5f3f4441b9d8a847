//! Saving a run as it is watched.

mod cap;
mod dropped;
mod parked;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dltop_trace::format::{self, FILE_HEADER, Piece};

use self::cap::Cap;
use crate::cli::Saving;
use crate::say;
use crate::whole_file::{self, Kind, folder_of, holds_something};

const TRACE: Kind = Kind {
    name: "a dltop trace",
    is_one: |path| format::starts_a_trace(&whole_file::start_of(path)),
    is_private: true,
};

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
        whole_file::require_folder_of(path)?;
        TRACE.may_replace(path)?;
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

    /// Finishes the trace of a command that failed or ran no op. If that leaves an earlier trace
    /// in its place, the command must not pass for having been recorded.
    pub fn finish_without_replacing(mut self, has_ops: bool) -> Result<()> {
        if !holds_something(&self.path) || !(TRACE.is_one)(&self.path) {
            return self.finish();
        }
        let (aside, name) = (failed(&self.path), self.path.display().to_string());
        self.move_to(&aside)?;
        ensure!(has_ops, "no op was seen, so {name} was left as it is, and holds an earlier run");
        say(format_args!(
            "the command failed, so {name} was left as it is; this run is in {}",
            aside.display()
        ));
        Ok(())
    }

    fn move_to(&mut self, path: &Path) -> Result<()> {
        let Some(partial) = &self.partial else { return Ok(()) };
        // The program may have made a file of that name by now.
        TRACE.may_replace(path).with_context(|| format!("this run is in {}", partial.display()))?;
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
    /// A run that never began leaves a file only to show that an earlier trace is out of date.
    fn drop(&mut self) {
        if !self.has_chunks
            && let Some(partial) = self.partial.clone()
            && (!holds_something(&self.path) || self.move_to(&failed(&self.path)).is_err())
        {
            let _ = fs::remove_file(partial);
        }
    }
}

/// What is left of a later run that was to replace the trace at `path`, or one in that folder.
pub fn later_attempt(path: &Path) -> Option<PathBuf> {
    let path = path.canonicalize().ok()?;
    let folder = if path.is_dir() { &path } else { folder_of(&path) };
    let modified = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
    let is_later = |attempt: &PathBuf| {
        let mut trace = attempt.with_extension("");
        let is_numbered =
            trace.extension().and_then(|it| it.to_str()?.parse::<u32>().ok()).is_some();
        if is_numbered && !trace.exists() {
            trace.set_extension("");
        }
        attempt.extension().is_some_and(|ending| ending == "failed" || ending == "partial")
            && (trace == path || path.is_dir())
            && modified(&trace).is_some_and(|time| modified(attempt) > Some(time))
    };
    folder.read_dir().ok()?.flatten().map(|entry| entry.path()).find(is_later)
}

fn failed(path: &Path) -> PathBuf {
    path.with_added_extension("failed")
}

/// An existing partial file is another dltop's, or all that is left of a run whose dltop was killed.
fn create_partial(path: &Path) -> io::Result<(File, PathBuf)> {
    let mut partial = path.with_added_extension("partial");
    for number in 2_u32.. {
        match File::options().read(true).write(true).create_new(true).mode(0o600).open(&partial) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                partial = path.with_added_extension(format!("{number}.partial"));
            }
            created => {
                let file = created?;
                TRACE.inherit_permissions(&file, path);
                return Ok((file, partial));
            }
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}
