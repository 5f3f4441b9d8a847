//! Another process's files, as it sees them.
//!
//! A path under `/proc/PID/root` would not do: the kernel follows an absolute link there from our
//! own root. It would miss a container's files, and let a container point us at the host's.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

const MAX_LINKS: u32 = 40;
/// Opens without reading, so that neither a pipe nor a device notices.
#[cfg(target_os = "linux")]
const ONLY_A_HANDLE: i32 = libc::O_PATH;
#[cfg(not(target_os = "linux"))]
const ONLY_A_HANDLE: i32 = libc::O_NONBLOCK;

/// The root folder of a process.
pub struct Root(Handle);

/// A file or folder that was found. It stays the same one whatever is renamed, and even once its
/// container has ended.
#[derive(Debug)]
pub struct Handle(File);

impl Root {
    /// It needs the permission to read the process's memory map.
    pub fn of(pid: u32) -> io::Result<Self> {
        Handle::open(format!("/proc/{pid}/root").as_ref(), 0).map(Self)
    }

    /// Follows a path and its links as the process would, and never out of the root.
    pub fn find(&self, path: &Path) -> io::Result<Handle> {
        let (mut found, mut rest, mut links) = (Vec::<Handle>::new(), path.to_owned(), 0);
        while let Some(first) = rest.components().next() {
            let mut after: PathBuf = rest.components().skip(1).collect();
            match first {
                Component::RootDir => found.clear(),
                Component::ParentDir => _ = found.pop(),
                Component::Normal(name) => {
                    let path = found.last().unwrap_or(&self.0).path().join(name);
                    match fs::read_link(&path) {
                        Ok(_) if links == MAX_LINKS => {
                            return Err(io::Error::from_raw_os_error(libc::ELOOP));
                        }
                        Ok(target) => {
                            links += 1;
                            after = target.join(after);
                        }
                        Err(_) => found.push(Handle::open(&path, libc::O_NOFOLLOW)?),
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
            rest = after;
        }
        found.pop().map_or_else(|| self.0.0.try_clone().map(Handle), Ok)
    }

    /// Opens a regular file for reading.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let handle = self.find(path)?;
        match handle.0.metadata()?.is_file() {
            true => File::open(handle.path()),
            false => Err(io::ErrorKind::InvalidInput.into()),
        }
    }
}

impl Handle {
    fn open(path: &Path, flags: i32) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).custom_flags(ONLY_A_HANDLE | flags).open(path)?;
        // It has become a link since it was looked at.
        match file.metadata()?.is_symlink() {
            true => Err(io::Error::from_raw_os_error(libc::ELOOP)),
            false => Ok(Self(file)),
        }
    }

    /// A path to it, which holds for as long as this handle does.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_within_the_root() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("root");
        fs::create_dir_all(inner.join("data")).unwrap();
        fs::write(inner.join("data/file"), "inside").unwrap();
        fs::write(outer.path().join("file"), "outside").unwrap();
        for (link, target) in [("absolute", "/data"), ("up", "../../.."), ("loop", "loop")] {
            symlink(target, inner.join(link)).unwrap();
        }
        symlink(outer.path(), inner.join("out")).unwrap();
        let root = Root(Handle::open(&inner, 0).unwrap());
        let read = |path: &str| root.open(path.as_ref()).and_then(io::read_to_string).ok();
        for path in ["/data/file", "/absolute/file", "/up/data/./file", "/../absolute/../data/file"]
        {
            assert_eq!(read(path).as_deref(), Some("inside"), "{path}");
        }
        for path in ["/out/file", "/up/file", "/../file", "/loop", "/data"] {
            assert_eq!(read(path), None, "{path}");
        }
    }
}
