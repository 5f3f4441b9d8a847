//! The registers and calling conventions of x86-64.

mod signal_frame;

use std::io;

use libc::{c_int, c_long};

use crate::ptrace::{Registers, Thread};
use crate::target::LIBC;
use crate::tracee::{Code, ReturnPath, SignalFrame};
use crate::{Error, Target};

/// The register set that holds the floating-point and vector state.
const NT_X86_XSTATE: c_int = 0x202;
const DIRECTION_FLAG: u64 = 1 << 10;
/// What the kernel leaves in `rax` of a system call that it will restart.
const RESTARTS: std::ops::RangeInclusive<i64> = -516..=-512;
const RESTART_UNLESS_HANDLED: i64 = -514;
const SYSCALL_BYTES: u64 = 2;

pub fn find_code(target: &Target) -> Result<Code, Error> {
    // `syscall; ret`, and `mov $15, %rax; syscall`.
    Ok(Code {
        system_call: target.find_code(LIBC, b"\x0f\x05\xc3")?,
        restorer: target.find_code(LIBC, b"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05")?,
    })
}

/// All that a thread resumes with, but its signal mask.
pub struct Context {
    pub registers: Registers,
    extended_state: Vec<u8>,
}

impl Context {
    pub fn interrupt(thread: Thread, wakes_event_loop: bool) -> io::Result<Self> {
        thread.interrupt()?;
        let extended_state = thread.register_set(NT_X86_XSTATE)?;
        Ok(Self { registers: resumable(thread.registers()?, wakes_event_loop), extended_state })
    }

    pub fn stack_pointer(&self) -> u64 {
        self.registers.rsp
    }

    pub fn signal_frame(&self, signal_mask: u64, restorer: u64) -> SignalFrame {
        signal_frame::new(&restarted(self.registers), &self.extended_state, signal_mask, restorer)
    }

    /// Registers with which to call a function. With no system call under way, the kernel neither
    /// makes nor restarts one.
    pub fn calling(&self, path: ReturnPath, rip: u64, [rdi, rsi]: [u64; 2]) -> Registers {
        let (rsp, eflags) = (path.frame, self.registers.eflags & !DIRECTION_FLAG);
        Registers { rip, rdi, rsi, rsp, eflags, rax: 0, orig_rax: u64::MAX, ..self.registers }
    }

    /// Makes a stopped thread call `rt_sigreturn` next, and nothing before.
    pub fn send_to_restorer(&self, thread: Thread, path: ReturnPath) -> io::Result<()> {
        let calling = self.calling(path, path.restorer, [0, 0]);
        // The return address has been popped.
        thread.set_registers(Registers { rsp: path.frame + 8, ..calling })
    }

    pub fn restore_vectors(&self, thread: Thread) -> io::Result<()> {
        thread.set_register_set(NT_X86_XSTATE, &self.extended_state)
    }
}

pub fn with_system_call(registers: Registers, number: c_long, arguments: [u64; 6]) -> Registers {
    let [rdi, rsi, rdx, r10, r8, r9] = arguments;
    Registers { rax: number as u64, rdi, rsi, rdx, r10, r8, r9, ..registers }
}

/// The number of the system call at which a thread has stopped.
pub fn system_call(registers: &Registers) -> c_long {
    registers.orig_rax as c_long
}

pub fn result(registers: &Registers) -> u64 {
    registers.rax
}

/// The registers with which a thread resumes from the stop that interrupted it.
fn resumable(mut registers: Registers, wakes_event_loop: bool) -> Registers {
    // Python runs pending calls when a wait for a lock is cut short, such as a wait for another
    // thread.
    if registers.orig_rax == libc::SYS_futex as u64 && RESTARTS.contains(&(registers.rax as i64)) {
        registers.rax = -libc::EINTR as u64;
    } else if registers.orig_rax as i64 >= 0 && registers.rax as i64 == i64::from(-libc::EINTR) {
        // A few calls, such as `epoll_wait`, fail at any stop. They start again, as the others do.
        // Python runs nothing for that error, but `asyncio` takes a turn if there are no events.
        let is_woken = wakes_event_loop && registers.orig_rax == libc::SYS_epoll_wait as u64;
        registers.rax = if is_woken { 0 } else { RESTART_UNLESS_HANDLED as u64 };
    }
    registers
}

/// `registers`, set up to repeat their system call, because `rt_sigreturn` restarts none.
fn restarted(mut registers: Registers) -> Registers {
    if registers.orig_rax as i64 >= 0 && RESTARTS.contains(&(registers.rax as i64)) {
        registers.rax = registers.orig_rax;
        registers.rip -= SYSCALL_BYTES;
    }
    registers
}
