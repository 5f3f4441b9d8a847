//! Reads the frames of other threads, while they run.
//!
//! Nothing keeps a frame or a code object alive meanwhile, so all of it is read through the kernel,
//! and what does not look like a code object fails the look.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use dltop_pytorch_core::samples::{LineTable, Span};
use dltop_pytorch_core::{Description, Position};

use super::frames::{MAX_DEPTH, Python};
use super::layout::{self, Layout, OBJECT_TYPE};
use crate::sys::library::Library;
use crate::sys::os;
use crate::sys::peek::{self, Blocks, Checked, Memory};

/// Where a `PyThreadState` links to the next newer and the next older one, and to its interpreter.
const NEWER: usize = 0;
const OLDER: usize = 8;
const INTERPRETER: usize = 16;
/// A `_gil_runtime_state` starts with its interval. Its locks and conditions follow these fields.
const GIL_HOLDER: usize = 8;
const GIL_LOCKED: usize = 16;
const GIL_BYTES: usize = 208;
/// Where a string and a `bytes` have their lengths, where a string has its form, and where the
/// contents of a `bytes` start.
const LENGTH: usize = 16;
const STRING_STATE: usize = 32;
const BYTES_START: usize = 32;

const MAX_THREADS: usize = 4096;
const MAX_OBJECT_BYTES: usize = 1 << 22;
/// No address of a program's lies above this, so adding an offset to one cannot overflow.
const ADDRESS_LIMIT: usize = 1 << 56;

static THREADS: OnceLock<Threads> = OnceLock::new();

pub struct Threads {
    layout: &'static Layout,
    /// The main interpreter, and where it points to its newest thread.
    interpreter: usize,
    newest: usize,
    /// Where a thread's state has its `pthread_t`, and where that has the kernel's number.
    pthread: usize,
    os_thread: usize,
    /// It lies within `_PyRuntime`, which is static.
    gil: usize,
    code_class: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PythonThread {
    state: usize,
    pub os_thread: i32,
}

/// What a code object says of itself.
pub struct Code {
    pub file: String,
    pub function: String,
    pub lines: LineTable,
}

/// One look at a thread, and room for the next.
#[derive(Default)]
pub struct Look {
    /// Outermost first.
    pub positions: Vec<Position>,
    pub holds_gil: bool,
    /// Each frame with its code and its instruction, innermost first.
    frames: Vec<(usize, usize, i32)>,
    /// The frame of each position.
    addresses: Vec<usize>,
}

/// Finds the offsets from the calling thread, whose state is `own`. They are taken only if they read
/// one of its frames as `known` describes it.
pub(super) fn calibrate(
    python: &'static Python,
    own: usize,
    switch_interval: usize,
    (position, known): (Position, &Description),
) -> Option<()> {
    let (memory, process) = (Checked::open().ok()?, Library::process());
    let interpreter = memory.word(own + INTERPRETER);
    let links = |link| {
        let next = |at: &usize| Some(memory.word(at.wrapping_add(link))).filter(|it| *it != 0);
        Vec::from_iter(std::iter::successors(Some(own), next).take(MAX_THREADS))
    };
    let (newer, older) = (links(NEWER), links(OLDER));
    // SAFETY: the call has no argument, and only reads a thread-local.
    let own_pthread = unsafe { libc::pthread_self() } as usize;
    let runtime = process.address(c"_PyRuntime")?;
    // Up to 3.11 the GIL is the runtime's. Later it is the interpreter's, which the runtime holds.
    let gil_owner = if python.layout.has_own_gil() { interpreter } else { runtime };
    let is_gil = |at: usize| {
        let holder = memory.word(at + GIL_HOLDER);
        memory.word(at) == switch_interval
            && (newer.contains(&holder) || older.contains(&holder))
            && memory.half_word(at + GIL_LOCKED) <= 1
    };
    let gil = gil_owner + memory.search(gil_owner, 1 << 14, is_gil)?;
    let is_own_number =
        |&at: &usize| memory.half_word(own_pthread + at) as i32 == os::thread_number();
    let threads = Threads {
        layout: &python.layout,
        interpreter,
        newest: memory.search(interpreter, 1 << 14, |at| Some(&memory.word(at)) == newer.last())?,
        pthread: memory.search(own, 512, |at| memory.word(at) == own_pthread)?,
        os_thread: (0..2048).step_by(4).find(is_own_number)?,
        gil: (runtime..runtime + (1 << 18)).contains(&gil).then_some(gil)?,
        code_class: process.address(c"PyCode_Type")?,
    };
    let code = threads.code(position)?;
    let Description { file, function, line, column, end_column } = known.clone();
    let fits = (code.file, code.function) == (file, function)
        && code.lines.at(position.offset) == Some(Span { line, column, end_column });
    fits.then(|| _ = THREADS.set(threads))
}

impl Threads {
    /// `None` if this Python's threads are not laid out as expected.
    pub fn get() -> Option<&'static Self> {
        THREADS.get()
    }

    /// Python's threads. One that is starting may have its parent's number, and is left out.
    pub fn list(&self, threads: &mut Vec<PythonThread>) {
        threads.clear();
        let memory = Blocks::default();
        let mut state = memory.word(self.interpreter + self.newest);
        while is_address(state)
            && memory.word(state + INTERPRETER) == self.interpreter
            && threads.len() < MAX_THREADS
        {
            let pthread = memory.word(state + self.pthread);
            let os_thread = memory.half_word(pthread.wrapping_add(self.os_thread)) as i32;
            threads.retain(|newer| newer.os_thread != os_thread);
            threads.extend((os_thread > 0).then_some(PythonThread { state, os_thread }));
            state = memory.word(state + OLDER);
        }
    }

    /// The addresses on which a thread waits for the GIL.
    pub fn gil(&self) -> Range<usize> {
        self.gil..self.gil + GIL_BYTES
    }

    /// Brings `look` up to date. It fails if the thread changed its frames too much meanwhile.
    pub fn look(&self, memory: &Blocks, thread: PythonThread, look: &mut Look) -> Option<()> {
        let Look { positions, holds_gil, frames, addresses } = look;
        memory.forget();
        frames.clear();
        let mut frame = self.layout.innermost_frame(memory, thread.state);
        while frame != 0 && frames.len() < MAX_DEPTH {
            is_address(frame).then_some(())?;
            let instruction = self.layout.instruction(memory, frame);
            if frames.is_empty() {
                // An op may last microseconds, so this is read as soon after the frame as can be.
                *holds_gil = self.gil_holder() == Some(thread.state);
            }
            frames.extend(instruction.map(|(code, offset)| (frame, code, offset)));
            frame = memory.word(frame + self.layout.caller);
        }
        let mut depth = 0;
        for &(frame, code, offset) in frames.iter().rev() {
            // Most outer frames are those of the last look, and their code need not be read again.
            if addresses.get(depth) != Some(&frame) || positions[depth].code != code {
                positions.truncate(depth);
                addresses.truncate(depth);
                let start = self.start_of(memory, code)?;
                if layout::is_placeholder(&start) {
                    continue;
                }
                positions.push(start);
                addresses.push(frame);
            }
            positions[depth].offset = offset;
            depth += 1;
        }
        positions.truncate(depth);
        addresses.truncate(depth);
        Some(())
    }

    /// Copies what a code object says, unless it has been freed.
    pub fn code(&self, position: Position) -> Option<Code> {
        let memory = Blocks::default();
        let Position { code, first_line, file, name, line_table, .. } = position;
        let length = memory.word(line_table.wrapping_add(LENGTH));
        let table = copy(line_table.wrapping_add(BYTES_START), length)?;
        let decode =
            if self.layout.has_columns() { LineTable::of_locations } else { LineTable::of_lines };
        let (file, function) = (self.string(&memory, file)?, self.string(&memory, name)?);
        memory.forget();
        (self.start_of(&memory, code)? == Position { offset: 0, ..position }).then(|| Code {
            file,
            function,
            lines: decode(&table, first_line),
        })
    }

    fn start_of(&self, memory: &Blocks, code: usize) -> Option<Position> {
        let is_code = is_address(code) && memory.word(code + OBJECT_TYPE) == self.code_class;
        is_code.then(|| self.layout.start_of(memory, code))
    }

    fn string(&self, memory: &Blocks, string: usize) -> Option<String> {
        is_address(string).then_some(())?;
        let state = memory.half_word(string + STRING_STATE) as usize;
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
        (is_compact && matches!(width, 1 | 2 | 4)).then_some(())?;
        let start = string + self.layout.characters[usize::from(!is_ascii)];
        let bytes = copy(start, memory.word(string + LENGTH).checked_mul(width)?)?;
        let character = |unit: &[u8]| {
            let code = unit.iter().rev().fold(0, |code, &byte| code << 8 | u32::from(byte));
            char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(bytes.chunks(width).map(character).collect())
    }

    fn gil_holder(&self) -> Option<usize> {
        // SAFETY: the GIL is static, and CPython itself uses these aligned fields atomically.
        unsafe {
            let locked = AtomicU32::from_ptr((self.gil + GIL_LOCKED) as *mut u32).load(Relaxed);
            let holder = AtomicUsize::from_ptr((self.gil + GIL_HOLDER) as *mut usize).load(Relaxed);
            (locked == 1).then_some(holder)
        }
    }
}

fn is_address(address: usize) -> bool {
    address != 0 && address.is_multiple_of(8) && address < ADDRESS_LIMIT
}

fn copy(address: usize, length: usize) -> Option<Vec<u8>> {
    let mut bytes = (length <= MAX_OBJECT_BYTES).then(|| vec![0; length])?;
    peek::copy(address, &mut bytes).then_some(bytes)
}
