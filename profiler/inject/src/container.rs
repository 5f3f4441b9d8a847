//! A process that has files or process ids of its own, and a place among its files for the probe.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{io, thread};

use rustix::fs::statvfs;

use crate::family::{environment, value};
use crate::target::status;
use crate::{Handle, Root};

/// A folder with less room is left to the job.
const MIN_FREE_BYTES: u64 = 64 << 20;
/// Linux's `ST_NOEXEC`.
const FORBIDS_CODE: u64 = 8;

/// Whether a process has other mounts, another root or other process ids than this one.
pub fn is_in_a_container(pid: u32) -> bool {
    let identity = |path: String| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    ["ns/mnt", "ns/pid", "root"].iter().any(|name| {
        let theirs = identity(format!("/proc/{pid}/{name}"));
        theirs.is_some() && theirs != identity(format!("/proc/self/{name}"))
    })
}

/// The id that a process knows itself by.
pub(crate) fn own_pid(pid: u32) -> Option<u32> {
    status(pid, "NSpid")?.rsplit('\t').next()?.parse().ok()
}

/// Makes or finds a folder in a container that only the process's user can enter, and from which
/// code may be loaded. `fill` is called with its path there, and with that user's rights to files.
/// Returns that path.
pub fn furnish(
    pid: u32,
    fill: impl Fn(&Root, &Path) -> io::Result<()> + Sync,
) -> io::Result<PathBuf> {
    let root = Root::of(pid)?;
    let id = |field| status(pid, field)?.split('\t').nth(1)?.parse::<u32>().ok();
    let (user, group) = id("Uid").zip(id("Gid")).ok_or(io::ErrorKind::NotFound)?;
    // Sockets are named by pid, and containers that share a `/tmp` have the same pids.
    let name = format!("dltop-{user}-{}", fs::metadata(format!("/proc/{pid}/ns/pid"))?.ino());
    let environment = environment(pid);
    let own = ["TMPDIR", "HOME"].into_iter().filter_map(|name| value(&environment, name));
    // `/dev/shm` is often small, and a loader fails when it is full.
    let parents = ["/tmp", "/var/tmp"].into_iter().chain(own).filter(|it| it.starts_with('/'));
    let search = || {
        act_on_files_as(user, group)?;
        let mut failures = Vec::new();
        for parent in parents {
            let path = Path::new(parent).join(&name);
            let made = root.find(parent.as_ref()).and_then(|it| make_private(&it, &name, user));
            match made.and_then(|()| fill(&root, &path)) {
                Ok(()) => return Ok(path),
                Err(error) => failures.push(format!("{}: {error}", parent.escape_debug())),
            }
        }
        let failures = failures.join("; ");
        Err(io::Error::other(format!("its container has no folder for the probe ({failures})")))
    };
    // The rights are the thread's, and end with it.
    let outcome = thread::scope(|scope| scope.spawn(search).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Fails for a folder on a file system that is mounted `noexec`.
pub fn require_loadable(folder: &Path) -> io::Result<()> {
    match statvfs(folder)?.f_flag.bits() & FORBIDS_CODE {
        0 => Ok(()),
        _ => Err(io::Error::other("code cannot be loaded from it")),
    }
}

fn make_private(parent: &Handle, name: &str, user: u32) -> io::Result<()> {
    require_loadable(&parent.path())?;
    let disk = statvfs(parent.path())?;
    if disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES {
        return Err(io::Error::other("it has too little room"));
    }
    let path = parent.path().join(name);
    match DirBuilder::new().mode(0o700).create(&path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    let folder = fs::symlink_metadata(path)?;
    match folder.is_dir() && folder.uid() == user && folder.mode() & 0o077 == 0 {
        true => Ok(()),
        false => Err(io::Error::other(format!("{name} is not private to the job's user"))),
    }
}

/// Root makes files as the job's user, or the job could not read them.
#[cfg(target_os = "linux")]
fn act_on_files_as(user: u32, group: u32) -> io::Result<()> {
    // SAFETY: these take any numbers, and change only this thread. Each returns the id from before.
    let now = unsafe {
        libc::setfsgid(group);
        libc::setfsuid(user);
        libc::setfsuid(user)
    };
    match now as u32 == user {
        true => Ok(()),
        false => Err(io::Error::other(
            "it runs as another user of its container; run dltop as root, or under `podman unshare`",
        )),
    }
}

#[cfg(not(target_os = "linux"))]
fn act_on_files_as(_: u32, _: u32) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
