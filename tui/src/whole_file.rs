//! Writes a file atomically, and never over a file of another kind.

use std::fs::{File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::Access;

/// Enough of a file's start to tell its kind by.
const START_BYTES: u64 = 64 << 10;

/// A kind of file that dltop writes.
pub struct Kind {
    /// The kind's name in messages: `a dltop trace`.
    pub name: &'static str,
    /// Whether a non-empty file is of this kind.
    pub is_one: fn(&Path) -> bool,
    /// Whether it may hold source, data or a command line.
    pub is_private: bool,
}

impl Kind {
    /// Refuses a path that holds a file of another kind, or one that is read-only.
    pub fn may_replace(&self, path: &Path) -> Result<()> {
        let name = path.display();
        ensure!(!path.is_dir(), "cannot write {name}: it is a folder");
        let is_other = holds_something(path) && !(self.is_one)(path);
        ensure!(!is_other, "{name} is not {}, so it was left as it is", self.name);
        ensure!(!is_read_only(path), "{name} is read-only, so it was left as it is");
        Ok(())
    }

    /// Calls `fill` to write a temporary file, which then replaces `path`.
    pub fn write<T>(&self, path: &Path, fill: impl FnOnce(File) -> Result<T>) -> Result<T> {
        if is_a_stream(path) {
            return fill(File::create(path)?);
        }
        self.may_replace(path)?;
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let mut drafts = tempfile::Builder::new();
        let mode = if self.is_private { 0o600 } else { 0o666 };
        let draft =
            drafts.permissions(Permissions::from_mode(mode)).tempfile_in(folder_of(&path))?;
        self.inherit_permissions(draft.as_file(), &path);
        let filled = fill(draft.as_file().try_clone()?)?;
        draft.persist(&path)?;
        Ok(filled)
    }

    /// Copies the permissions of `earlier` to `file`. A private file skips those that let everybody
    /// in, as they are a default and not a choice.
    pub fn inherit_permissions(&self, file: &File, earlier: &Path) {
        let permissions = earlier.metadata().map(|earlier| earlier.permissions());
        if let Some(chosen) =
            permissions.ok().filter(|it| !self.is_private || it.mode() & 0o007 == 0)
        {
            // Not every file system has permissions.
            let _ = file.set_permissions(chosen);
        }
    }
}

/// The first bytes of a file, or none if it cannot be read.
pub fn start_of(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(START_BYTES).read_to_end(&mut start));
    start
}

pub fn holds_something(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
}

/// Root may write anything, so the file's own bits count too.
pub fn is_read_only(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| {
        file.permissions().readonly() || rustix::fs::access(path, Access::WRITE_OK).is_err()
    })
}

/// Whether it is a device or a pipe, which must be written to and not replaced.
pub fn is_a_stream(path: &Path) -> bool {
    path.exists() && !path.is_file()
}

/// Refuses a path whose folder is missing, so that this shows before any work is done.
pub fn require_folder_of(path: &Path) -> Result<()> {
    let (name, folder) = (path.display(), folder_of(path));
    ensure!(folder.is_dir(), "cannot write {name}: there is no folder {}", folder.display());
    Ok(())
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
