//! A helper process that shows which signals were sent to the whole job, and not only to dltop.
//!
//! Nothing tells the receiver of a signal who else was sent it. So a small process waits in the
//! program's process group with every signal blocked. A signal to the group, from the terminal, or
//! from a scheduler that goes through all of a job's processes is left pending there.
//!
//! The witness is a shell, so that `pkill dltop` misses it. It has the program's command line as
//! its arguments, so that `pkill -f train.py`, which matches both dltop and the program, hits it
//! too.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::{fs, io, mem, ptr};

use libc::pid_t;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

/// Each line lists signals to forget: ignoring one discards it, even while it is blocked. The
/// script ends when dltop closes the pipe, however dltop ends.
const SCRIPT: &str = "while read list; do trap '' $list; trap - $list; echo; done";
const REPLY_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// dltop's process group. It is 0 where that was made outside dltop's namespace, as under `unshare`
/// or `nsenter`, and rustix cannot return that.
pub fn own_group() -> pid_t {
    // SAFETY: the call takes no argument, and changes nothing.
    unsafe { libc::getpgrp() }
}

pub struct Witness(Child);

impl Witness {
    /// Starts one in `group`, or in a group of its own if that is in another session. Returns
    /// `None` if it cannot start, or if its signals cannot be read.
    pub fn start(command: &[OsString], group: pid_t) -> Option<Self> {
        let start_in = |group| {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", SCRIPT, "signal-witness"]).args(command).env_clear().current_dir("/");
            shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
            if let Some(group) = group {
                shell.process_group(group);
            }
            // SAFETY: the closure makes only calls that are safe between `fork` and `exec`.
            unsafe { shell.pre_exec(block_all_signals) }.spawn().map(Self)
        };
        let other = (group != own_group()).then_some(group);
        let mut witness = start_in(other).or_else(|_| start_in(Some(0))).ok()?;
        witness.signals()?;
        Some(witness)
    }

    /// The witness's pending signals, as a mask with signal 1 in bit 0. `None` if they are
    /// unreadable.
    pub fn signals(&mut self) -> Option<u64> {
        if let Some(status) = self.0.try_wait().ok()? {
            return status.signal().map(|signal| 1 << (signal - 1));
        }
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).ok()?;
        let pending = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?;
        u64::from_str_radix(pending.trim(), 16).ok()
    }

    /// Makes the witness discard these signals, so that it can report each again. Returns whether
    /// it did. It keeps its pid, since a scheduler may signal the same list of pids again.
    pub fn forget(&mut self, signals: u64) -> bool {
        let (Some(input), Some(output)) = (&mut self.0.stdin, &mut self.0.stdout) else {
            return false;
        };
        let numbers = (1..=64).filter(|signal| signals >> (signal - 1) & 1 == 1);
        let list: Vec<_> = numbers.map(|signal: u32| signal.to_string()).collect();
        writeln!(input, "{}", list.join(" ")).is_ok()
            && retry_on_intr(|| {
                poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&REPLY_TIMEOUT))
            }) == Ok(1)
            && output.read_exact(&mut [0]).is_ok()
            && self.signals().is_some_and(|left| left & signals == 0)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn block_all_signals() -> io::Result<()> {
    // SAFETY: zeros are a valid set, which the first call fills and the second reads. The third
    // takes any number.
    unsafe {
        let mut all = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_SETMASK, &all, ptr::null_mut());
        // A shell cannot discard a signal that it inherited as ignored, as under `nohup`.
        (1..=64).for_each(|signal| _ = libc::signal(signal, libc::SIG_DFL));
    }
    Ok(())
}
