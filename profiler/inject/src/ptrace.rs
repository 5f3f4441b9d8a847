//! The requests of ptrace, for one thread.

use std::fs::{File, OpenOptions};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

pub use libc::user_regs_struct as Registers;
use libc::{c_int, c_uint, pid_t};

const STOP_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_REGISTER_SET_BYTES: usize = 32 << 10;
pub const FAULTS: [c_int; 5] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP];

/// A thread that the calling one traces.
#[derive(Clone, Copy)]
pub struct Thread(pub pid_t);

#[derive(PartialEq)]
enum Stop {
    Interrupted,
    SystemCall,
    Signal(c_int),
}

impl Thread {
    /// Starts to trace it, and lets it run on.
    pub fn seize(pid: u32) -> io::Result<Self> {
        let thread = Self(pid as pid_t);
        thread.plain_request(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD as usize)?;
        Ok(thread)
    }

    pub fn detach(self) -> io::Result<()> {
        self.plain_request(libc::PTRACE_DETACH, 0)
    }

    pub fn memory(self) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).open(format!("/proc/{}/mem", self.0))
    }

    pub fn interrupt(self) -> io::Result<()> {
        self.plain_request(libc::PTRACE_INTERRUPT, 0)?;
        self.await_interruption()
    }

    /// Takes it from whichever stop it is in to an interrupt stop.
    pub fn interrupt_again(self) -> io::Result<()> {
        self.plain_request(libc::PTRACE_INTERRUPT, 0)?;
        // This fails if the thread is running.
        let _ = self.plain_request(libc::PTRACE_CONT, 0);
        self.await_interruption()
    }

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

    pub fn registers(self) -> io::Result<Registers> {
        let mut registers = MaybeUninit::<Registers>::zeroed();
        // SAFETY: the request writes within the struct, whose fields are all integers.
        unsafe {
            self.transfer(libc::PTRACE_GETREGSET, libc::NT_PRSTATUS, registers.as_mut_ptr())?;
            Ok(registers.assume_init())
        }
    }

    pub fn set_registers(self, mut registers: Registers) -> io::Result<()> {
        // SAFETY: the request reads one such struct.
        unsafe { self.transfer(libc::PTRACE_SETREGSET, libc::NT_PRSTATUS, &raw mut registers) }
            .map(drop)
    }

    /// One of the kernel's other sets of registers.
    pub fn register_set(self, set: c_int) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; MAX_REGISTER_SET_BYTES];
        // SAFETY: the request writes within these bytes.
        let length = unsafe { self.transfer(libc::PTRACE_GETREGSET, set, &raw mut bytes[..]) }?;
        bytes.truncate(length);
        Ok(bytes)
    }

    pub fn set_register_set(self, set: c_int, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: the request only reads these bytes.
        unsafe { self.transfer(libc::PTRACE_SETREGSET, set, ptr::from_ref(bytes).cast_mut()) }
            .map(drop)
    }

    /// Gets or sets a set of registers, and returns its length.
    ///
    /// # Safety
    ///
    /// `buffer` must be initialised, and for a request that gets, writable with any bytes.
    unsafe fn transfer<T: ?Sized>(
        self,
        request: c_uint,
        set: c_int,
        buffer: *mut T,
    ) -> io::Result<usize> {
        // SAFETY: the caller's contract. Both requests stay within the buffer that is described.
        unsafe {
            let mut buffer =
                libc::iovec { iov_base: buffer.cast(), iov_len: size_of_val(&*buffer) };
            self.request(request, set as usize, &raw mut buffer as usize).map(|()| buffer.iov_len)
        }
    }

    pub fn signal_mask(self, request: c_uint, mask: &mut u64) -> io::Result<()> {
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
    pub fn run_to_system_call(self) -> io::Result<Registers> {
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
