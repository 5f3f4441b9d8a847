//! Pauses a watched process, steps it and reads its tensors.

use std::fs;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dltop_trace::control::{Channel, Reply, Request};
use dltop_trace::debug::{
    Answer, Breakpoint, Command, Number, Status, TensorReport, Until, Window,
};
use dltop_trace::{Home, Slot};

use crate::whole_file::{self, Kind};

const NPY_FILE: Kind = Kind {
    name: "a NumPy array",
    is_one: |path| whole_file::start_of(path).starts_with(b"\x93NUMPY"),
    is_private: true,
};

/// Reading a tensor may mean copying it from a device.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// The one debugger of a process. Dropping it removes the breakpoints and lets the process run on.
///
/// No call waits for the process to stop: ask [`Debugger::status`] for that. The texts in a status
/// are the program's own, and may hold control characters.
pub struct Debugger {
    pid: u32,
    /// `None` after a failure, as a late answer would be mistaken for the next command's.
    channel: Option<Channel>,
}

impl Debugger {
    /// Takes over a process that is being watched, with any breakpoints that it was started with.
    pub fn connect(pid: u32) -> Result<Self> {
        Self::connect_in(&Home::open()?, pid)
    }

    pub fn connect_in(home: &Home, pid: u32) -> Result<Self> {
        let channel = dltop_inject::connect(pid, home)
            .with_context(|| format!("cannot reach process {pid}"))?;
        let mut debugger = Self { pid, channel: Some(channel) };
        debugger.status().map(|_| debugger)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether the process still answers. After an error, this tells its end from a refusal.
    pub fn is_connected(&self) -> bool {
        self.channel.is_some()
    }

    pub fn status(&mut self) -> Result<Status> {
        self.ask_for_status(Command::Status)
    }

    /// Replaces the breakpoints. They hold from the next op that starts.
    pub fn set_breakpoints(&mut self, breakpoints: &[Breakpoint]) -> Result<Status> {
        self.ask_for_status(Command::Break(breakpoints.to_vec()))
    }

    /// Pauses the process after its next op, unless it is paused already.
    pub fn pause(&mut self) -> Result<Status> {
        match self.status()? {
            Status { paused: None, .. } => self.run(Until::NextOp),
            paused => Ok(paused),
        }
    }

    pub fn run(&mut self, until: Until) -> Result<Status> {
        self.ask_for_status(Command::Run(until))
    }

    /// Tells the process that a peer in its job is paused, which it may be waiting for.
    pub fn excuse(&mut self) -> Result<Status> {
        self.ask_for_status(Command::PeerIsPaused)
    }

    /// Reads some rows of a tensor of the op at which the process is paused.
    pub fn window(&mut self, slot: Slot, window: Window) -> Result<Vec<Vec<Number>>> {
        match self.ask(Command::Window(slot, window))? {
            Answer::Window(rows) => Ok(rows),
            _ => bail!("process {} gave the answer to another question", self.pid),
        }
    }

    /// Writes a tensor of the paused op as a `.npy` file, atomically. NumPy has no bf16, so that
    /// becomes f32. dltop does the writing, so a full disk cannot harm the program.
    pub fn save(&mut self, tensor: &TensorReport, path: &Path) -> Result<()> {
        let cannot = || format!("cannot write {}", path.display());
        ensure!(!path.exists() || path.is_file(), "{}: it is no plain file", cannot());
        NPY_FILE
            .write(path, |file| self.write_npy(tensor, BufWriter::new(file)))
            .with_context(cannot)
    }

    fn write_npy(&mut self, tensor: &TensorReport, mut out: impl Write) -> Result<()> {
        let (header, element_bytes) = npy_header(tensor)?;
        out.write_all(&header)?;
        let mut first = 0;
        loop {
            let mut bytes = self.bytes(tensor.slot, first)?;
            if bytes.is_empty() {
                break;
            }
            if tensor.dtype == "bf16" {
                let halves = bytes.as_chunks().0.iter();
                bytes = halves.flat_map(|&[low, high]| [0, 0, low, high]).collect();
            }
            first += bytes.len().div_ceil(element_bytes) as u64;
            out.write_all(&bytes)?;
        }
        let elements: u64 = tensor.shape.iter().product();
        ensure!(first == elements, "the program has moved on to another op");
        Ok(out.flush()?)
    }

    fn bytes(&mut self, slot: Slot, first: u64) -> Result<Vec<u8>> {
        let Answer::Bytes(digits) = self.ask(Command::Bytes(slot, first))? else {
            bail!("process {} gave the answer to another question", self.pid);
        };
        let value = |digit: u8| char::from(digit).to_digit(16).unwrap_or(0) as u8;
        let pairs = digits.as_bytes().as_chunks().0.iter();
        Ok(pairs.map(|&[high, low]| value(high) << 4 | value(low)).collect())
    }

    fn ask_for_status(&mut self, command: Command) -> Result<Status> {
        match self.ask(command)? {
            Answer::Status(status) => Ok(status),
            _ => bail!("process {} gave the answer to another question", self.pid),
        }
    }

    fn ask(&mut self, command: Command) -> Result<Answer> {
        let gone = || format!("process {} does not answer", self.pid);
        let mut channel = self.channel.take().with_context(gone)?;
        let reply = channel.ask(&Request::Debug { command }, REPLY_TIMEOUT).with_context(gone)?;
        self.channel = Some(channel);
        match reply {
            Reply::Debugging { answer } => Ok(answer),
            Reply::Refused { reason } => bail!("process {}: {reason}", self.pid),
            _ => bail!("process {} gave an answer that this dltop does not know", self.pid),
        }
    }
}

/// The header of a file in NumPy's format 1.0, and the size of each element that follows.
fn npy_header(tensor: &TensorReport) -> Result<(Vec<u8>, usize)> {
    let (kind, size) = match tensor.dtype.as_str() {
        "bool" => ('b', 1),
        "bf16" => ('f', 4),
        name => {
            let kind = name.chars().next().filter(|kind| "fiu".contains(*kind));
            let bits = name.get(1..).and_then(|bits| bits.parse::<usize>().ok());
            let known = kind.zip(bits).filter(|(_, bits)| [8, 16, 32, 64].contains(bits));
            known.map(|(kind, bits)| (kind, bits / 8)).context("its type cannot be saved")?
        }
    };
    let shape: String = tensor.shape.iter().map(|length| format!("{length},")).collect();
    let fields =
        format!("{{'descr': '<{kind}{size}', 'fortran_order': False, 'shape': ({shape})}}");
    // With the ten bytes before it and its line end, the header fills a multiple of 64.
    let width = (fields.len() + 11).next_multiple_of(64) - 11;
    let length = u16::try_from(width + 1)?.to_le_bytes();
    let fields = format!("{fields:width$}\n");
    Ok(([b"\x93NUMPY\x01\x00", &length[..], fields.as_bytes()].concat(), size))
}

/// The processes that have a control socket and are `root` or descend from it, in the order of
/// their ids. A job's processes come and go, and a PyTorch one has no socket before its first op.
pub fn debuggable(home: &Home, root: u32) -> Vec<u32> {
    let parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        // The parent is the fourth field. The second is a name, which may hold any character.
        status.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    };
    let is_in_job = |&pid: &u32| std::iter::successors(Some(pid), parent).any(|it| it == root);
    home.pids().unwrap_or_default().into_iter().filter(is_in_job).collect()
}
