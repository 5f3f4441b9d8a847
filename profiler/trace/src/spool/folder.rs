//! A spool's folder: its file names, and the lock that keeps it from being removed.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};

use crate::{Home, StreamId};

/// Names the spool that a process started by dltop records into from its first op.
pub const SPOOL_VARIABLE: &str = "DLTOP_SPOOL";

const FOLDER_PREFIX: &str = "spool-";
const LOCK_FILE: &str = "held";

/// A shared hold on a spool. The folder is removed when its last holder drops this.
///
/// Holding is a file lock, which the kernel releases however the holder ends. That is how a process
/// learns that the dltop which started it has gone.
#[derive(Debug)]
pub struct Spool {
    path: PathBuf,
    lock: File,
}

impl Spool {
    /// Makes a new, empty spool.
    pub fn create(home: &Home) -> io::Result<Self> {
        let name = format!("{:016x}", StreamId::random().0);
        // It gets its real name once it is held, so that no sweep can mistake it for an abandoned
        // one.
        let draft = home.path().join(format!("new-{name}"));
        fs::DirBuilder::new().mode(0o700).create(&draft)?;
        let lock = File::create(draft.join(LOCK_FILE))?;
        flock(&lock, FlockOperation::LockShared)?;
        let path = home.path().join(format!("{FOLDER_PREFIX}{name}"));
        fs::rename(draft, &path)?;
        Ok(Self { path, lock })
    }

    /// Holds an existing spool.
    pub fn hold(path: &Path) -> io::Result<Self> {
        let lock = File::open(path.join(LOCK_FILE))?;
        flock(&lock, FlockOperation::LockShared)?;
        Ok(Self { path: path.to_owned(), lock })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        let _ = flock(&self.lock, FlockOperation::Unlock);
        remove_unless_held(&self.path);
    }
}

/// Whether anybody holds the spool at `path`.
pub fn is_held(path: &Path) -> bool {
    // The check takes a brief exclusive lock, so one caller can mistake another for a holder. That
    // only delays the right answer until its next call.
    File::open(path.join(LOCK_FILE))
        .is_ok_and(|lock| flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err())
}

/// Removes the spools whose holders were all killed.
pub fn sweep(home: &Home) {
    for entry in fs::read_dir(home.path()).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(FOLDER_PREFIX.as_bytes()) {
            remove_unless_held(&entry.path());
        }
    }
}

fn remove_unless_held(path: &Path) {
    if path.join(LOCK_FILE).exists() && !is_held(path) {
        let _ = fs::remove_dir_all(path);
    }
}

/// The file whose lock holds the spool at `folder`. A PyTorch process that records there maps it,
/// which is how dltop tells it from one that runs unwatched.
pub fn lock_file(folder: &Path) -> PathBuf {
    folder.join(LOCK_FILE)
}

/// Names a file in a spool: one part of one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PartName {
    /// The stream.
    pub stream: StreamId,
    /// Counts the stream's parts, from 0.
    pub number: u32,
}

impl PartName {
    /// The number of the empty part that ends a stream.
    pub const LAST: u32 = u32::MAX;

    /// The file's path in the spool at `folder`.
    pub fn path_in(self, folder: &Path) -> PathBuf {
        folder.join(format!("{:016x}-{:08}.dltrace", self.stream.0, self.number))
    }

    pub(super) fn parse(file_name: &str) -> Option<Self> {
        let (stream, number) = file_name.strip_suffix(".dltrace")?.split_once('-')?;
        let stream = StreamId(u64::from_str_radix(stream, 16).ok()?);
        Some(Self { stream, number: number.parse().ok()? })
    }
}
