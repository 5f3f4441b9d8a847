//! Reads the frames of threads, while they run.
//!
//! Nothing keeps a frame or a code object alive meanwhile, so all of it is read through the kernel,
//! and what does not look like a code object fails the look.

use std::iter::successors;

use dltop_pytorch_core::Position;
use dltop_pytorch_core::samples::LineTable;

use crate::layout::{self, Layout, OBJECT_TYPE};
use crate::{AddressSpace, Blocks, Memory};

/// Frames further out than this are left out.
pub const MAX_DEPTH: usize = 1000;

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

/// The threads of one process's main interpreter.
pub struct Threads<A> {
    space: A,
    layout: Layout,
    /// The interpreter, and where it points to its newest thread.
    interpreter: usize,
    newest: usize,
    /// Where a thread's state has its `pthread_t`, and where that has the kernel's number.
    pthread: usize,
    os_thread: usize,
    code_class: usize,
}

/// The address of a `_gil_runtime_state`.
#[derive(Clone, Copy)]
pub struct Gil(pub usize);

impl Gil {
    /// The address of the word that names the thread which last took it.
    pub fn holder(self) -> usize {
        self.0 + GIL_HOLDER
    }

    /// The address of the half word that is 1 while a thread has it.
    pub fn locked(self) -> usize {
        self.0 + GIL_LOCKED
    }

    /// Whether a futex is one of its own.
    pub(crate) fn has(self, address: usize) -> bool {
        (self.0..self.0 + GIL_BYTES).contains(&address)
    }
}

/// A thread that has a state in the interpreter.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PythonThread {
    /// The address of that state.
    pub state: usize,
    /// The kernel's number for it, in the process's own namespace.
    pub os_thread: i32,
}

/// What a code object says of itself.
pub struct Code {
    /// The file, as Python names it.
    pub file: String,
    /// The function.
    pub function: String,
    /// The source of each instruction.
    pub lines: LineTable,
}

/// One look at a thread, and room for the next.
#[derive(Default)]
pub struct Look {
    /// Outermost first.
    pub positions: Vec<Position>,
    /// Whether the thread had the GIL.
    pub holds_gil: bool,
    /// Each frame with its code and its instruction, innermost first.
    frames: Vec<(usize, usize, i32)>,
    /// The frame of each position.
    addresses: Vec<usize>,
}

impl<A: AddressSpace> Threads<A> {
    /// Finds the offsets from the state of one thread. `is_its_number` knows the kernel's number for it.
    /// `code_class` is the address of `PyCode_Type`.
    pub fn around(
        space: A,
        layout: Layout,
        code_class: usize,
        state: usize,
        is_its_number: impl Fn(i32) -> bool,
    ) -> Option<Self> {
        let memory = Blocks::new(&space);
        let interpreter = memory.word(state + INTERPRETER);
        let newer = |at: &usize| Some(memory.word(at + NEWER)).filter(|it| is_address(*it));
        let newest = successors(Some(state), newer).take(MAX_THREADS).last()?;
        let is_pthread = |at: usize| is_address(at) && at != state && is_pthread(&memory, at);
        let in_state = (0..512).step_by(8).filter(|at| is_pthread(memory.word(state + at)));
        let (pthread, os_thread) = in_state.into_iter().find_map(|pthread| {
            let number = |at: &usize| memory.half_word(memory.word(state + pthread) + at) as i32;
            Some((pthread, (0..2048).step_by(4).find(|at| is_its_number(number(at)))?))
        })?;
        let newest = memory.search(interpreter, 1 << 14, |at| memory.word(at) == newest)?;
        Some(Self { space, layout, interpreter, newest, pthread, os_thread, code_class })
    }

    /// Finds them with no help from inside the process. `runtime` is the address of `_PyRuntime`, and
    /// `is_a_thread` knows the kernel's numbers for the process's threads.
    pub fn search(
        space: A,
        layout: Layout,
        [runtime, code_class]: [usize; 2],
        is_a_thread: impl Fn(i32) -> bool,
    ) -> Option<Self> {
        let memory = &Blocks::new(&space);
        let pointers = |start: usize, bytes: usize| {
            let words = (start..start + bytes).step_by(8).map(move |at| memory.word(at));
            words.filter(|word| is_address(*word))
        };
        // The runtime points to its interpreter, and that to a thread which points back.
        pointers(runtime, 2048).find_map(|interpreter| {
            let scratch = Blocks::new(&space);
            let is_newest = |state: &usize| {
                scratch.forget();
                scratch.word(state + INTERPRETER) == interpreter && scratch.word(state + NEWER) == 0
            };
            pointers(interpreter, 1 << 14).filter(is_newest).find_map(|state| {
                Self::around(space.clone(), layout, code_class, state, &is_a_thread)
            })
        })
    }

    /// Finds the GIL by its switch interval in microseconds. `runtime` is the address of `_PyRuntime`.
    pub fn find_gil(&self, runtime: usize, switch_interval: usize) -> Option<Gil> {
        let (memory, mut threads) = (Blocks::new(&self.space), Vec::new());
        self.list(&mut threads);
        // Up to 3.11 the GIL is the runtime's. Later it is the interpreter's, which the runtime holds.
        let owner = if self.layout.has_own_gil() { self.interpreter } else { runtime };
        let is_gil = |at: usize| {
            memory.word(at) == switch_interval
                && threads.iter().any(|it| it.state == memory.word(Gil(at).holder()))
                && memory.half_word(Gil(at).locked()) <= 1
        };
        let gil = owner + memory.search(owner, 1 << 14, is_gil)?;
        (runtime..runtime + (1 << 18)).contains(&gil).then_some(Gil(gil))
    }

    /// Python's threads. One that is starting may have its parent's number, and is left out.
    pub fn list(&self, threads: &mut Vec<PythonThread>) {
        threads.clear();
        let memory = Blocks::new(&self.space);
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

    /// Brings `look` up to date. It fails if the thread changed its frames too much meanwhile.
    pub fn look(
        &self,
        memory: &Blocks<A>,
        thread: PythonThread,
        look: &mut Look,
        holds_gil_now: impl Fn() -> bool,
    ) -> Option<()> {
        let Look { positions, holds_gil, frames, addresses } = look;
        memory.forget();
        frames.clear();
        let mut frame = self.layout.innermost_frame(memory, thread.state);
        while frame != 0 && frames.len() < MAX_DEPTH {
            is_address(frame).then_some(())?;
            let instruction = self.layout.instruction(memory, frame);
            if frames.is_empty() {
                // An op may last microseconds, so this is read as soon after the frame as can be.
                *holds_gil = holds_gil_now();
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
        let memory = Blocks::new(&self.space);
        let Position { code, first_line, file, name, line_table, .. } = position;
        let length = memory.word(line_table.wrapping_add(LENGTH));
        let table = self.copy(line_table.wrapping_add(BYTES_START), length)?;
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

    fn start_of(&self, memory: &Blocks<A>, code: usize) -> Option<Position> {
        let is_code = is_address(code) && memory.word(code + OBJECT_TYPE) == self.code_class;
        is_code.then(|| self.layout.start_of(memory, code))
    }

    fn string(&self, memory: &Blocks<A>, string: usize) -> Option<String> {
        is_address(string).then_some(())?;
        let state = memory.half_word(string + STRING_STATE) as usize;
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
        (is_compact && matches!(width, 1 | 2 | 4)).then_some(())?;
        let start = string + self.layout.characters[usize::from(!is_ascii)];
        let bytes = self.copy(start, memory.word(string + LENGTH).checked_mul(width)?)?;
        let character = |unit: &[u8]| {
            let code = unit.iter().rev().fold(0, |code, &byte| code << 8 | u32::from(byte));
            char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(bytes.chunks(width).map(character).collect())
    }

    fn copy(&self, address: usize, length: usize) -> Option<Vec<u8>> {
        let mut bytes = (length <= MAX_OBJECT_BYTES).then(|| vec![0; length])?;
        self.space.copy(address, &mut bytes).then_some(bytes)
    }
}

/// Whether glibc's descriptor of a thread lies there.
fn is_pthread(memory: &impl Memory, address: usize) -> bool {
    /// What its list of robust mutexes gives as the distance from a link to its lock.
    const FUTEX_OFFSET: usize = -32_isize as usize;
    if cfg!(target_arch = "x86_64") {
        memory.word(address) == address
    } else {
        memory.search(address, 512, |at| memory.word(at) == FUTEX_OFFSET).is_some()
    }
}

fn is_address(address: usize) -> bool {
    address != 0 && address.is_multiple_of(8) && address < ADDRESS_LIMIT
}
