//! The kernel's `struct rt_sigframe` on aarch64.

use crate::ptrace::Registers;
use crate::tracee::SignalFrame;

/// The room for the records of other registers. Zeros end their list.
const RECORDS_BYTES: usize = 4096;
/// The kernel ignores an invalid alternate stack, and so keeps the thread's own.
const INVALID_STACK_FLAGS: u64 = 3;

/// A frame below the thread's stack.
pub fn new(registers: &Registers, records: &[u8], signal_mask: u64) -> SignalFrame {
    let words = [
        // `siginfo_t`, and the flags and link of the `ucontext`.
        &[0; 16 + 2][..],
        &[0, INVALID_STACK_FLAGS, 0],
        &[signal_mask],
        // The rest of the mask, padding, and the address of a fault.
        &[0; 15 + 1 + 1],
        &registers.regs,
        &[registers.sp, registers.pc, registers.pstate, 0],
    ];
    let mut bytes: Vec<u8> = words.concat().into_iter().flat_map(u64::to_ne_bytes).collect();
    let end = bytes.len() + RECORDS_BYTES;
    bytes.extend(records);
    bytes.resize(end, 0);
    SignalFrame { address: (registers.sp - end as u64) & !15, bytes }
}
