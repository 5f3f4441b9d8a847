//! The registers and calling conventions of aarch64.

mod interruption;
mod signal_frame;
mod vectors;

use std::io;

use libc::{c_int, c_long};

use self::vectors::Vectors;
use crate::ptrace::{Registers, Thread};
use crate::target::LIBC;
use crate::tracee::{Code, ReturnPath, SignalFrame};
use crate::{Error, Target};

/// `svc #0` and `ret`.
const SYSTEM_CALL: u32 = 0xd400_0001;
const RETURN: u32 = 0xd65f_03c0;
const INSTRUCTION_BYTES: u64 = 4;
/// The registers that hold the number of a system call, and a return address.
const NUMBER: usize = 8;
const LINK: usize = 30;
/// The bits of `pstate` that make the next instruction fault unless a branch may land on it.
const BRANCH_TYPE: u64 = 3 << 10;
/// The register sets with the system call that is under way, and with the state of the shadow stack.
const NT_ARM_SYSTEM_CALL: c_int = 0x404;
const NT_ARM_GCS: c_int = 0x410;

pub fn find_code(target: &Target) -> Result<Code, Error> {
    // `mov x8, #number`.
    let choose = |number: c_long| 0xd280_0008 | (number as u32) << 5;
    // The kernel would take a call from the place of an interrupted one for its restart. `getpid`
    // is never interrupted.
    let getpid = [choose(libc::SYS_getpid), SYSTEM_CALL, RETURN].map(u32::to_le_bytes);
    let restorer = [choose(libc::SYS_rt_sigreturn), SYSTEM_CALL].map(u32::to_le_bytes);
    Ok(Code {
        system_call: target.find_code(LIBC, getpid.as_flattened())? + INSTRUCTION_BYTES,
        restorer: target.find_code(&["[vdso]"], restorer.as_flattened())?,
    })
}

/// All that a thread resumes with, but its signal mask.
pub struct Context {
    pub registers: Registers,
    /// The same for a return through `rt_sigreturn`.
    restarted: Registers,
    vectors: Vectors,
}

impl Context {
    pub fn interrupt(thread: Thread, wakes_event_loop: bool) -> io::Result<Self> {
        let [registers, restarted] = interruption::interrupt(thread, wakes_event_loop)?;
        // Whatever is refused below, the thread must not see a failed call.
        thread.set_registers(registers)?;
        if thread.register_set(NT_ARM_GCS).is_ok_and(|features| features[0] & 1 == 1) {
            return Err(io::Error::other("it runs with a shadow stack"));
        }
        Ok(Self { registers, restarted, vectors: Vectors::of(thread)? })
    }

    pub fn stack_pointer(&self) -> u64 {
        self.registers.sp
    }

    /// The restorer is not in the frame, but in the link register.
    pub fn signal_frame(&self, signal_mask: u64, _restorer: u64) -> SignalFrame {
        signal_frame::new(&self.restarted, &self.vectors.signal_records(), signal_mask)
    }

    /// Registers with which to call a function.
    pub fn calling(&self, path: ReturnPath, pc: u64, arguments: [u64; 2]) -> Registers {
        let mut regs = self.registers.regs;
        regs[..2].copy_from_slice(&arguments);
        regs[LINK] = path.restorer;
        Registers { regs, sp: path.frame, pc, pstate: self.registers.pstate & !BRANCH_TYPE }
    }

    /// Makes a stopped thread call `rt_sigreturn` next, and nothing before.
    pub fn send_to_restorer(&self, thread: Thread, path: ReturnPath) -> io::Result<()> {
        // If dltop dies between these, the call that is under way is still made. It is then either
        // `rt_sigreturn` itself, or has null arguments.
        thread.set_registers(self.calling(path, path.restorer, [0, 0]))?;
        thread.set_register_set(NT_ARM_SYSTEM_CALL, &(-1_i32).to_ne_bytes())
    }

    pub fn restore_vectors(&self, thread: Thread) -> io::Result<()> {
        self.vectors.restore(thread)
    }
}

pub fn with_system_call(
    mut registers: Registers,
    number: c_long,
    arguments: [u64; 6],
) -> Registers {
    registers.regs[..6].copy_from_slice(&arguments);
    registers.regs[NUMBER] = number as u64;
    registers
}

/// The number of the system call at which a thread has stopped.
pub fn system_call(registers: &Registers) -> c_long {
    registers.regs[NUMBER] as c_long
}

pub fn result(registers: &Registers) -> u64 {
    registers.regs[0]
}
