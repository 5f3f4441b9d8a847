//! Stops a thread so that a system call which it waits in goes on afterwards.
//!
//! On aarch64 the kernel tells a tracer little of that call. It has already wound the thread back to
//! a call that it will restart, or has put the error over the first argument of one that it will not.

use std::os::unix::fs::FileExt;
use std::{fs, io};

use super::{INSTRUCTION_BYTES, NUMBER, SYSTEM_CALL, result, system_call};
use crate::ptrace::{Registers, Thread};

const INTERRUPTED: u64 = -libc::EINTR as u64;

/// The registers with which the thread resumes: directly, and through `rt_sigreturn`.
pub fn interrupt(thread: Thread, wakes_event_loop: bool) -> io::Result<[Registers; 2]> {
    let memory = thread.memory()?;
    let waiting = fs::read_to_string(format!("/proc/{}/syscall", thread.0)).unwrap_or_default();
    thread.interrupt()?;
    let first = thread.registers()?;
    let mut instruction = [0; 4];
    let is_at_a_call = memory.read_exact_at(&mut instruction, first.pc).is_ok()
        && u32::from_le_bytes(instruction) == SYSTEM_CALL;
    let (call, now) = if is_at_a_call {
        // Only once the thread has entered the call again does it show whether that waits, and
        // whether the kernel goes on with it by `restart_syscall`, which keeps the time that is left.
        thread.run_to_system_call()?;
        thread.interrupt_again()?;
        (Some(first), thread.registers()?)
    } else {
        (before_call(&waiting, first), first)
    };

    // A signal's handler may have taken the thread elsewhere.
    let Some(call) = call.filter(|call| call.sp == now.sp) else { return Ok([now; 2]) };
    let after_call = call.pc + INSTRUCTION_BYTES;
    let returning = |result| {
        let mut registers = Registers { pc: after_call, ..call };
        registers.regs[0] = result;
        [registers; 2]
    };
    let has_failed = now.pc == after_call && result(&now) == INTERRUPTED;
    Ok(match system_call(&call) {
        // Python runs pending calls when a wait for a lock is cut short.
        libc::SYS_futex if now.pc == call.pc => returning(INTERRUPTED),
        _ if now.pc == call.pc => [now, call],
        // Python runs nothing for that error, but `asyncio` takes a turn if there are no events.
        libc::SYS_epoll_pwait if has_failed && wakes_event_loop => returning(0),
        _ if has_failed => [call; 2],
        _ => [now; 2],
    })
}

/// The registers with which the call was made that `waiting` describes, if the thread has just left it.
/// That text has the call's number, its six arguments, the stack pointer and the next instruction.
fn before_call(waiting: &str, mut now: Registers) -> Option<Registers> {
    let (number, words) = waiting.trim().split_once(" 0x")?;
    let words = words.split(" 0x").map(|word| u64::from_str_radix(word, 16).ok());
    let [first, ref others @ .., sp, pc] = words.collect::<Option<Vec<_>>>()?[..] else {
        return None;
    };
    let is_same = number.parse() == Ok(now.regs[NUMBER])
        && others == &now.regs[1..6]
        && (sp, pc) == (now.sp, now.pc);
    now.regs[0] = first;
    now.pc -= INSTRUCTION_BYTES;
    is_same.then_some(now)
}
