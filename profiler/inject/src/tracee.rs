//! Makes another process's main thread run one call, and then restores the thread.
//!
//! dltop may be killed at any instant, so the thread never depends on dltop to be restored. Before
//! its registers are changed, a signal frame with their values is written below its stack, and
//! whatever it is made to run returns to `rt_sigreturn`. As long as dltop lives, it stops the
//! thread there and restores it directly, which also keeps the remaining time of an interrupted
//! sleep.

use std::fs::OpenOptions;
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use libc::{c_int, c_uint, pid_t, user_regs_struct as Registers};

use crate::signal_frame::SignalFrame;

const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// The register set that holds the floating-point and vector state, and its maximum size.
const NT_X86_XSTATE: usize = 0x202;
const MAX_EXTENDED_STATE_BYTES: usize = 32 << 10;
const FAULTS: [c_int; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP];
const DIRECTION_FLAG: u64 = 1 << 10;
/// What the kernel leaves in `rax` of a system call that it will restart.
const RESTARTS: std::ops::RangeInclusive<i64> = -516..=-512;
const RESTART_UNLESS_HANDLED: i64 = -514;
const SYSCALL_BYTES: u64 = 2;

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
    registers: Registers,
    extended_state: Vec<u8>,
    signal_mask: u64,
    /// Its signal frame, once it may have left the stop in which its state was saved.
    return_path: Option<ReturnPath>,
}

/// Instructions in the other process's C library.
#[derive(Clone, Copy)]
pub struct Code {
    /// `syscall`, and then `ret`.
    pub system_call: u64,
    /// The call of `rt_sigreturn` that a signal handler returns to.
    pub restorer: u64,
}

#[derive(Clone, Copy)]
struct ReturnPath {
    frame: u64,
    restorer: u64,
}

#[derive(Clone, Copy)]
struct Thread(pid_t);

#[derive(PartialEq)]
enum Stop {
    Interrupted,
    SystemCall,
    Signal(c_int),
}

impl Tracee {
    /// With `wakes_event_loop`, a wait in `epoll_wait` ends as if its time had run out.
    pub fn stop(pid: u32, wakes_event_loop: bool) -> io::Result<Self> {
        let thread = Thread(pid as pid_t);
        thread.plain_request(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD as usize)?;
        thread.plain_request(libc::PTRACE_INTERRUPT, 0)?;
        thread.await_interruption()?;
        let mut extended_state = vec![0; MAX_EXTENDED_STATE_BYTES];
        let length = thread.extended_state(libc::PTRACE_GETREGSET, &mut extended_state)?;
        extended_state.truncate(length);
        let mut signal_mask = 0;
        thread.signal_mask(libc::PTRACE_GETSIGMASK, &mut signal_mask)?;
        let registers = resumable(thread.registers()?, wakes_event_loop);
        thread.set_registers(registers)?;
        Ok(Self { thread, registers, extended_state, signal_mask, return_path: None })
    }

    pub fn stack_pointer(&self) -> u64 {
        self.registers.rsp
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
        let memory = OpenOptions::new().write(true).open(format!("/proc/{}/mem", self.thread.0))?;
        let restarted = restarted(self.registers);
        let frame =
            SignalFrame::new(&restarted, &self.extended_state, self.signal_mask, code.restorer);
        memory.write_all_at(&frame.bytes, frame.address)?;
        self.return_path = Some(ReturnPath { frame: frame.address, restorer: code.restorer });

        let calling = self.registers_for_call(frame.address);
        // `malloc` would not do: the thread may have been stopped inside it.
        self.thread.set_registers(Registers {
            rip: code.system_call,
            rax: libc::SYS_mmap as u64,
            rdi: 0,
            rsi: data.len() as u64,
            rdx: (libc::PROT_READ | libc::PROT_WRITE) as u64,
            r10: (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64,
            r8: u64::MAX,
            r9: 0,
            ..calling
        })?;
        // Block signals until the thread is restored. Faults stay unblocked: a blocked fault would
        // lose its handler.
        let mut blocked = FAULTS.iter().fold(u64::MAX, |mask, signal| mask & !(1 << (signal - 1)));
        self.thread.signal_mask(libc::PTRACE_SETSIGMASK, &mut blocked)?;
        self.thread.run_to_system_call()?;
        let copy = self.thread.run_to_system_call()?.rax;
        if let code @ -4095..0 = copy as i64 {
            return Err(io::Error::from_raw_os_error(-code as i32));
        }
        memory.write_all_at(data, copy)?;

        self.thread.set_registers(Registers {
            rip: function,
            rdi: argument,
            rsi: copy,
            ..calling
        })?;
        while self.thread.run_to_system_call()?.orig_rax != libc::SYS_rt_sigreturn as u64 {}
        Ok(())
    }

    /// Registers with which to run other code. With no system call under way, the kernel neither
    /// makes nor restarts one.
    fn registers_for_call(&self, rsp: u64) -> Registers {
        let eflags = self.registers.eflags & !DIRECTION_FLAG;
        Registers { rsp, eflags, rax: 0, orig_rax: u64::MAX, ..self.registers }
    }

    /// Restores the thread. If dltop dies after any step of this, the thread still restores itself.
    fn restore(&mut self) -> io::Result<()> {
        let Some(ReturnPath { frame, restorer }) = self.return_path else { return Ok(()) };
        let thread = self.thread;
        // This fails if the thread is still running, in which case it returns through its frame.
        let _ =
            thread.set_registers(Registers { rip: restorer, ..self.registers_for_call(frame + 8) });
        // Return to an interrupt stop, after which the kernel restarts the interrupted system call.
        thread.plain_request(libc::PTRACE_INTERRUPT, 0)?;
        let _ = thread.plain_request(libc::PTRACE_CONT, 0);
        thread.await_interruption()?;
        thread.extended_state(libc::PTRACE_SETREGSET, &mut self.extended_state)?;
        thread.signal_mask(libc::PTRACE_SETSIGMASK, &mut self.signal_mask)?;
        thread.set_registers(self.registers)
    }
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

impl Drop for Tracee {
    fn drop(&mut self) {
        // These fail only if the process has ended.
        let _ = self.restore();
        let _ = self.thread.plain_request(libc::PTRACE_DETACH, 0);
    }
}

impl Thread {
    /// # Safety
    ///
    /// If `request` reads or writes this process's memory through `data`, that must be valid for it.
    unsafe fn request(self, request: c_uint, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: the caller's contract.
        match unsafe { libc::ptrace(request as _, self.0, address, data) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// A request whose data is a plain number.
    fn plain_request(self, request: c_uint, number: usize) -> io::Result<()> {
        // SAFETY: no caller passes a request that takes a pointer.
        unsafe { self.request(request, 0, number) }
    }

    fn registers(self) -> io::Result<Registers> {
        let mut registers = MaybeUninit::<Registers>::uninit();
        // SAFETY: the request fills the whole struct when it succeeds.
        unsafe {
            self.request(libc::PTRACE_GETREGS, 0, registers.as_mut_ptr() as usize)
                .map(|()| registers.assume_init())
        }
    }

    fn set_registers(self, registers: Registers) -> io::Result<()> {
        // SAFETY: the request reads one such struct.
        unsafe { self.request(libc::PTRACE_SETREGS, 0, &raw const registers as usize) }
    }

    /// Gets or sets the floating-point and vector state, and returns its length.
    fn extended_state(self, request: c_uint, state: &mut [u8]) -> io::Result<usize> {
        let mut buffer = libc::iovec { iov_base: state.as_mut_ptr().cast(), iov_len: state.len() };
        // SAFETY: both requests stay within the buffer that is described.
        unsafe { self.request(request, NT_X86_XSTATE, &raw mut buffer as usize) }
            .map(|()| buffer.iov_len)
    }

    fn signal_mask(self, request: c_uint, mask: &mut u64) -> io::Result<()> {
        // SAFETY: both requests use as many bytes as they are told.
        unsafe { self.request(request, size_of::<u64>(), ptr::from_mut(mask) as usize) }
    }

    /// Waits for an interruption that has been asked for, and passes on the signals that come first.
    fn await_interruption(self) -> io::Result<()> {
        loop {
            match self.wait()? {
                Stop::Interrupted => return Ok(()),
                stop => {
                    // Any stop consumes the pending interrupt, so request it again.
                    self.plain_request(libc::PTRACE_INTERRUPT, 0)?;
                    self.plain_request(
                        libc::PTRACE_CONT,
                        if let Stop::Signal(signal) = stop { signal as usize } else { 0 },
                    )?;
                }
            }
        }
    }

    /// Lets the thread run until it enters or leaves a system call.
    fn run_to_system_call(self) -> io::Result<Registers> {
        let mut signal = 0;
        loop {
            self.plain_request(libc::PTRACE_SYSCALL, signal as usize)?;
            signal = match self.wait()? {
                Stop::SystemCall => return self.registers(),
                // dltop caused the fault, so it is not delivered to the job.
                Stop::Signal(fault) if FAULTS.contains(&fault) => {
                    return Err(io::Error::other("a call into its interpreter failed"));
                }
                Stop::Signal(signal) => signal,
                Stop::Interrupted => 0,
            };
        }
    }

    /// Waits for a stop without collecting it (`WNOWAIT`). If it were collected and this process
    /// then died, the signal that the thread stopped for would be lost.
    fn wait(self) -> io::Result<Stop> {
        const FLAGS: c_int =
            libc::WEXITED | libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        let started = Instant::now();
        loop {
            // SAFETY: zeros are a valid `siginfo_t`, which the call fills in as that of a child.
            let (result, pid, code, status) = unsafe {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                let result = libc::waitid(libc::P_PID, self.0 as libc::id_t, &mut info, FLAGS);
                (result, info.si_pid(), info.si_code, info.si_status())
            };
            match pid {
                _ if result == -1 => return Err(io::Error::last_os_error()),
                0 if started.elapsed() > STOP_TIMEOUT => {
                    return Err(io::Error::other("its main thread does not respond; try again"));
                }
                0 => thread::sleep(Duration::from_micros(20)),
                _ if code != libc::CLD_TRAPPED => return Err(io::Error::other("it has ended")),
                _ if status >> 8 == libc::PTRACE_EVENT_STOP => return Ok(Stop::Interrupted),
                _ if status == libc::SIGTRAP | 0x80 => return Ok(Stop::SystemCall),
                _ => return Ok(Stop::Signal(status)),
            }
        }
    }
}
