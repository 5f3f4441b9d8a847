//! Finds the control socket of a process that does not share our folder, as in a container.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use dltop_trace::Home;
use dltop_trace::control::Channel;

use crate::container::own_pid;
use crate::target::{is_within_reach, numbered};
use crate::{Root, is_in_a_container};

/// The thread of a recorder that listens.
const LISTENER: &str = "dltop-control";

/// Connects to a process's control socket, in `home` or wherever else it has one.
pub fn connect(pid: u32, home: &Home) -> io::Result<Channel> {
    let is_absent = |error: &io::Error| {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
    };
    if !is_in_a_container(pid) {
        match home.connect(pid) {
            Err(error) if is_absent(&error) => {}
            outcome => return outcome,
        }
    }
    let path = bound_path(pid).ok_or(ErrorKind::NotFound)?;
    let socket = UnixStream::connect(Root::of(pid)?.find(&path)?.path())?;
    // A process with the same pid in another container may have taken the name since.
    match peer(&socket) == Some(pid) {
        true => Ok(Channel::new(socket)),
        false => Err(io::Error::other("another process has replaced its socket")),
    }
}

/// The path at which a process's recorder listens, as the process knows it.
fn bound_path(pid: u32) -> Option<PathBuf> {
    let name = |id| fs::read_to_string(format!("/proc/{pid}/task/{id}/comm")).unwrap_or_default();
    let mut threads = numbered(&format!("/proc/{pid}/task")).map(name);
    if !is_within_reach(pid) || !threads.any(|name| name.trim_end() == LISTENER) {
        return None;
    }
    let target = |number| fs::read_link(format!("/proc/{pid}/fd/{number}")).ok();
    let open = Vec::from_iter(numbered(&format!("/proc/{pid}/fd")).filter_map(target));
    let ending = format!("/{}.sock", own_pid(pid)?);
    let sockets = fs::read(format!("/proc/{pid}/net/unix")).ok()?;
    // A line ends in the socket's inode and its path.
    String::from_utf8_lossy(&sockets).lines().filter(|it| it.ends_with(&ending)).find_map(|line| {
        let (fields, path) = line.split_at(line.find('/')?);
        let inode = fields.split_whitespace().next_back()?;
        open.contains(&format!("socket:[{inode}]").into()).then(|| path.into())
    })
}

/// The process that listens at the other end, by our number for it.
#[cfg(target_os = "linux")]
fn peer(socket: &UnixStream) -> Option<u32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    let (socket, buffer) = (std::os::fd::AsRawFd::as_raw_fd(socket), (&raw mut peer).cast());
    // SAFETY: the call writes at most `length` bytes, which is the size of the buffer.
    let result = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, buffer, &mut length)
    };
    (result == 0).then_some(peer.pid as u32)
}

#[cfg(not(target_os = "linux"))]
fn peer(_: &UnixStream) -> Option<u32> {
    None
}
