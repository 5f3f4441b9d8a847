//! Writes a file whole or not at all.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};

/// Has `fill` write a draft, which then takes the place of `path` with its permissions.
pub fn write<T>(path: &Path, fill: impl FnOnce(File) -> Result<T>) -> Result<T> {
    if is_a_stream(path) {
        return fill(File::create(path)?);
    }
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let mut drafts = tempfile::Builder::new();
    let draft = drafts.permissions(Permissions::from_mode(0o666)).tempfile_in(folder_of(&path))?;
    if let Ok(earlier) = path.metadata() {
        draft.as_file().set_permissions(earlier.permissions())?;
    }
    let filled = fill(draft.as_file().try_clone()?)?;
    draft.persist(&path)?;
    Ok(filled)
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
