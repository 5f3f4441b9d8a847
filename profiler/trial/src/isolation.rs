//! Gives this process and its children a view of the file system in which no write lasts.
//!
//! Every mount becomes read-only. The folders in which programs write get an overlay in memory, so
//! that they seem writable.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::process::{getgid, getuid};

/// `kept` stays writable, and each of `replaced` is seen in place of the file at its path.
/// The process must have one thread.
pub(crate) fn enter(kept: &Path, replaced: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    let (user, group, here) = (getuid().as_raw(), getgid().as_raw(), env::current_dir()?);
    // With a user namespace even root cannot hide a mount under an overlay by mistake.
    // SAFETY: neither flag touches memory or file descriptors.
    if unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) } != 0 {
        return Err(io::Error::last_os_error());
    }
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?;

    let layers = kept.join("layers");
    fs::create_dir(&layers)?;
    mount("tmpfs", &layers, "tmpfs", MountFlags::empty(), None)?;
    // An overlay may cover both.
    let (real, layers) = (fs::File::open(kept)?, fs::File::open(&layers)?);
    let mut writable = vec![PathBuf::from("/proc")];
    for (number, folder) in folders_to_overlay(&here).into_iter().enumerate() {
        if !writable.iter().any(|covered| folder.starts_with(covered))
            && overlay(&folder, &through(&layers).join(number.to_string())).is_ok()
        {
            writable.push(folder);
        }
    }
    mount_bind(through(&real), kept)
        .or_else(|_| rustix::mount::mount_bind_recursive(through(&real), kept))?;
    writable.push(kept.to_owned());
    for (path, copy) in replaced {
        mount_bind(copy, path)?;
    }
    set_read_only(Path::new("/"), true)?;
    writable.iter().try_for_each(|folder| set_read_only(folder, false))?;
    env::set_current_dir(here)
}

fn through(folder: &fs::File) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}

/// Each comes after those that it lies in. One with a mount below it cannot have an overlay.
fn folders_to_overlay(here: &Path) -> Vec<PathBuf> {
    let usual = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from);
    let own = [Some(here.to_owned()), Some(env::temp_dir()), env::home_dir()];
    let all = usual.into_iter().chain(own.into_iter().flatten());
    let mut folders: Vec<_> = all.filter_map(|folder| folder.canonicalize().ok()).collect();
    folders.retain(|folder| folder.parent().is_some());
    folders.sort();
    folders
}

fn overlay(folder: &Path, layer: &Path) -> io::Result<()> {
    let (upper, work) = (layer.join("upper"), layer.join("work"));
    fs::create_dir_all(&upper)?;
    fs::create_dir(&work)?;
    fs::set_permissions(&upper, fs::metadata(folder)?.permissions())?;
    // A descriptor's path has no comma or colon, which the options could not hold.
    let lower = fs::File::open(folder)?;
    let [lower_path, upper, work] =
        [through(&lower), upper, work].map(|it| it.display().to_string());
    let options =
        CString::new(format!("lowerdir={lower_path},upperdir={upper},workdir={work},userxattr"))?;
    Ok(mount("overlay", folder, "overlay", MountFlags::empty(), &*options)?)
}

/// Makes a mount and all below it read-only, or that one mount writable.
fn set_read_only(path: &Path, is_read_only: bool) -> io::Result<()> {
    const READ_ONLY: u64 = 1;
    let path = CString::new(path.as_os_str().as_bytes())?;
    // The fields of `struct mount_attr`: those to set, those to clear, the propagation, and a namespace.
    let (attributes, flags): ([u64; 4], _) = match is_read_only {
        true => ([READ_ONLY, 0, 0, 0], libc::AT_RECURSIVE),
        false => ([0, READ_ONLY, 0, 0], 0),
    };
    // SAFETY: the path is a C string, and the array has the layout and the size of that struct.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
