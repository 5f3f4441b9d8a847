//! Makes another process's main thread run one call, and then restores the thread.
//!
//! dltop may be killed at any instant, so the thread never depends on dltop to be restored. Before
//! its registers are changed, a signal frame with their values is written below its stack, and
//! whatever it is made to run returns to `rt_sigreturn`. As long as dltop lives, it stops the
//! thread there and restores it directly, which also keeps the remaining time of an interrupted
//! sleep.

use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::{io, ptr, thread};

use crate::processor::{self, Context};
use crate::ptrace::{FAULTS, Thread};

/// Runs `body` with all signals blocked, so that none stops this process halfway. It runs on its
/// own thread, whose exit detaches anything that it still traces.
pub fn with_signals_blocked<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises `all` before it is read, and `before` is only written.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = thread::scope(|scope| scope.spawn(body).join());
    // SAFETY: the call above, whose arguments were valid, initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// A stopped thread. Dropping it restores the thread and detaches from it.
pub struct Tracee {
    thread: Thread,
    context: Context,
    signal_mask: u64,
    /// Its signal frame, once it may have left the stop in which its state was saved.
    return_path: Option<ReturnPath>,
}

/// Instructions that the other process has already.
#[derive(Clone, Copy)]
pub struct Code {
    /// A system call, and then a return.
    pub system_call: u64,
    /// The call of `rt_sigreturn` that a signal handler returns to.
    pub restorer: u64,
}

/// What `rt_sigreturn` restores a thread from: its registers, its vector state and its signal mask.
pub struct SignalFrame {
    /// It is also the stack pointer with which a function is called.
    pub address: u64,
    pub bytes: Vec<u8>,
}

/// The signal frame through which a call returns, and the code that uses it.
#[derive(Clone, Copy)]
pub struct ReturnPath {
    pub frame: u64,
    pub restorer: u64,
}

impl Tracee {
    /// With `wakes_event_loop`, a wait in `epoll_wait` ends as if its time had run out.
    pub fn stop(pid: u32, wakes_event_loop: bool) -> io::Result<Self> {
        let thread = Thread::seize(pid)?;
        let context = Context::interrupt(thread, wakes_event_loop)?;
        thread.set_registers(context.registers)?;
        let mut signal_mask = 0;
        thread.signal_mask(libc::PTRACE_GETSIGMASK, &mut signal_mask)?;
        Ok(Self { thread, context, signal_mask, return_path: None })
    }

    pub fn stack_pointer(&self) -> u64 {
        self.context.stack_pointer()
    }

    /// Calls `function` with `argument` and the address of a copy of `data`. The copy is never
    /// freed, because it is read later.
    pub fn call(
        &mut self,
        code: Code,
        function: u64,
        argument: u64,
        data: &[u8],
    ) -> io::Result<()> {
        let memory = self.thread.memory()?;
        let frame = self.context.signal_frame(self.signal_mask, code.restorer);
        memory.write_all_at(&frame.bytes, frame.address)?;
        let path = ReturnPath { frame: frame.address, restorer: code.restorer };
        self.return_path = Some(path);

        // `malloc` would not do: the thread may have been stopped inside it.
        let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let kind = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let arguments = [0, data.len() as u64, access, kind, u64::MAX, 0];
        let calling = self.context.calling(path, code.system_call, [0, 0]);
        self.thread.set_registers(processor::with_system_call(
            calling,
            libc::SYS_mmap,
            arguments,
        ))?;
        // Block signals until the thread is restored. Faults stay unblocked: a blocked fault would
        // lose its handler.
        let mut blocked = FAULTS.iter().fold(u64::MAX, |mask, signal| mask & !(1 << (signal - 1)));
        self.thread.signal_mask(libc::PTRACE_SETSIGMASK, &mut blocked)?;
        self.thread.run_to_system_call()?;
        let copy = processor::result(&self.thread.run_to_system_call()?);
        if let code @ -4095..0 = copy as i64 {
            return Err(io::Error::from_raw_os_error(-code as i32));
        }
        memory.write_all_at(data, copy)?;

        self.thread.set_registers(self.context.calling(path, function, [argument, copy]))?;
        while processor::system_call(&self.thread.run_to_system_call()?) != libc::SYS_rt_sigreturn {
        }
        Ok(())
    }

    /// Restores the thread. If dltop dies after any step of this, the thread still restores itself.
    fn restore(&mut self) -> io::Result<()> {
        let Some(path) = self.return_path else { return Ok(()) };
        let thread = self.thread;
        // This fails if the thread is still running, in which case it returns through its frame.
        let _ = self.context.send_to_restorer(thread, path);
        // Only at an interrupt stop does the kernel take all registers, and restart a system call.
        thread.interrupt_again()?;
        self.context.restore_vectors(thread)?;
        thread.signal_mask(libc::PTRACE_SETSIGMASK, &mut self.signal_mask)?;
        thread.set_registers(self.context.registers)
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // These fail only if the process has ended.
        let _ = self.restore();
        let _ = self.thread.detach();
    }
}
