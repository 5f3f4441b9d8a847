//! Shows a program patched files where there are no namespaces: it runs in a mirror of its folder.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Fills `mirror` with links into `folder`, but for the folders on the way to `files`. In those, Python
/// files are copied, since Python follows a script's link to find the modules beside it.
pub(crate) fn build(folder: &Path, mirror: &Path, files: &[(PathBuf, String)]) -> io::Result<()> {
    fs::create_dir(mirror)?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (path, copy) = (entry.path(), mirror.join(entry.file_name()));
        if let Some((_, text)) = files.iter().find(|(changed, _)| *changed == path) {
            fs::write(copy, text)?;
        } else if files.iter().any(|(changed, _)| changed.starts_with(&path)) {
            build(&path, &copy, files)?;
        } else if path.extension().is_some_and(|it| it == "py") && path.is_file() {
            fs::copy(path, copy)?;
        } else if entry.file_name() != "__pycache__" {
            symlink(path, copy)?;
        }
    }
    Ok(())
}
