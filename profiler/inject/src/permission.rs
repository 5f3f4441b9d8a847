//! Whether the system lets this process trace others, and if not, why.

use std::fs;

use crate::target::status;

pub(crate) const PLATFORM: &str =
    "entering a running process works on Linux, on x86-64 and aarch64 only";
const CAP_SYS_PTRACE: u32 = 19;

/// What keeps this process from tracing the same user's other processes, if anything does.
pub fn obstacle() -> Option<String> {
    if !cfg!(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))) {
        return Some(PLATFORM.to_owned());
    }
    if is_blocked_by_seccomp() {
        return Some("a seccomp filter, such as a container's, blocks the system call".to_owned());
    }
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let capabilities =
        status("self", "CapEff").and_then(|bits| u64::from_str_radix(&bits, 16).ok());
    let is_privileged = capabilities.is_some_and(|bits| bits >> CAP_SYS_PTRACE & 1 == 1);
    let forbids = scope.trim() == "3" || ["1", "2"].contains(&scope.trim()) && !is_privileged;
    forbids.then(|| format!("kernel.yama.ptrace_scope is {}", scope.trim()))
}

/// Why tracing `pid` was refused.
pub(crate) fn reason(pid: u32) -> String {
    match status(pid, "TracerPid").filter(|tracer| tracer != "0") {
        Some(tracer) => format!("process {tracer} is tracing it already"),
        None => obstacle().unwrap_or_else(|| "the system refused".to_owned()),
    }
}

#[cfg(target_os = "linux")]
fn is_blocked_by_seccomp() -> bool {
    // SAFETY: no process has the number 0, so the call can only fail.
    unsafe { libc::ptrace(libc::PTRACE_INTERRUPT, 0, 0, 0) };
    std::io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH)
}

#[cfg(not(target_os = "linux"))]
fn is_blocked_by_seccomp() -> bool {
    false
}
