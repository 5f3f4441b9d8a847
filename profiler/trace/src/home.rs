//! The private folder where a user's watched processes and viewers meet.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use crate::control::Channel;

/// This environment variable overrides the folder. A process and its viewer must agree on it.
pub const HOME_VARIABLE: &str = "DLTOP_DIR";

/// The folder of control sockets and spools, which only its user can enter.
#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    /// Opens `$DLTOP_DIR`, or else `/tmp/dltop-UID`, making it if need be.
    ///
    /// `TMPDIR` and `XDG_RUNTIME_DIR` are ignored because they often differ between a batch job and
    /// the login that wants to attach to it.
    pub fn open() -> io::Result<Self> {
        match std::env::var_os(HOME_VARIABLE).filter(|path| !path.is_empty()) {
            Some(path) => Self::at(Path::new(&path)),
            None => Self::at(Path::new(&format!("/tmp/dltop-{}", user_id()))),
        }
    }

    /// Opens the folder at `path`, making it if need be. Refuses one that others could enter.
    pub fn at(path: &Path) -> io::Result<Self> {
        let checked = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let (link, folder) = (fs::symlink_metadata(path)?, fs::metadata(path)?);
            if link.uid() != user_id() || folder.uid() != user_id() {
                return Err(io::Error::other("it belongs to another user"));
            }
            if folder.mode() & 0o077 != 0 {
                return Err(io::Error::other("other users can enter it; `chmod 700` it"));
            }
            std::path::absolute(path)
        };
        checked().map(Self).map_err(|error| {
            let path = path.display();
            let message = format!("cannot use {path} ({HOME_VARIABLE} names another): {error}");
            io::Error::new(error.kind(), message)
        })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The control socket of the process `pid`.
    pub fn socket(&self, pid: u32) -> PathBuf {
        self.0.join(format!("{pid}.sock"))
    }

    /// Connects to that socket.
    pub fn connect(&self, pid: u32) -> io::Result<Channel> {
        UnixStream::connect(self.socket(pid)).map(Channel::new)
    }

    /// The pids that have a socket here, in order. Some may belong to processes that were killed.
    pub fn pids(&self) -> io::Result<Vec<u32>> {
        let mut pids: Vec<u32> = fs::read_dir(&self.0)?
            .filter_map(|entry| {
                entry.ok()?.file_name().to_str()?.strip_suffix(".sock")?.parse().ok()
            })
            .collect();
        pids.sort_unstable();
        Ok(pids)
    }
}

fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn it_is_made_private_and_refused_once_it_is_not() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("home");
        Home::at(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o700);

        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        assert!(Home::at(&path).unwrap_err().to_string().contains("other users can enter"));
    }
}
