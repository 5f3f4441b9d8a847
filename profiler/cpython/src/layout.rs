//! Where each version of CPython keeps the fields of threads, frames and code objects.
//!
//! The offsets are those of its own headers on 64-bit platforms.

use dltop_loops::Held;
use dltop_pytorch_core::Position;

use crate::Memory;

/// Where an object points to its class.
pub const OBJECT_TYPE: usize = 8;
/// Where a class points to its name.
pub const TYPE_NAME: usize = 24;
/// From 3.14, a frame marks its references in these bits. With both set, the rest is an integer.
const TAGS: usize = 3;

/// The offsets of one version.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The offsets to follow from a thread's state to its innermost frame.
    to_frame: &'static [usize],
    /// Where a frame points to its caller.
    pub caller: usize,
    /// Where it points to its code.
    pub code: usize,
    instruction: Instruction,
    /// The byte that says who owns a frame, and its minimum value for a frame that runs no code.
    owner: Option<(usize, u8)>,
    /// Where its locals start.
    pub locals: usize,
    stack: Stack,
    /// What each item of a `with` keeps on the stack.
    context_slots: usize,
    /// What each `for` loop keeps there.
    loop_slots: usize,
    /// Where a tuple's items start.
    pub tuple_items: usize,
    first_line: usize,
    file: usize,
    name: usize,
    line_table: usize,
    /// Where the characters start in an ASCII string, and in any other.
    pub characters: [usize; 2],
}

/// Where a frame's value stack starts.
#[derive(Clone, Copy)]
enum Stack {
    /// The frame points to it from here.
    Pointer(usize),
    /// After the locals, whose number the code object holds here.
    AfterLocals(usize),
}

#[derive(Clone, Copy)]
enum Instruction {
    /// The frame holds an index of two-byte units here.
    Index(usize),
    /// The frame holds a pointer at the first offset, into the code that starts at the second.
    Pointer(usize, usize),
}

const PYTHON_3_10: Layout = Layout {
    to_frame: &[24],
    caller: 24,
    code: 32,
    instruction: Instruction::Index(96),
    owner: None,
    locals: 352,
    stack: Stack::Pointer(64),
    context_slots: 1,
    loop_slots: 1,
    tuple_items: 24,
    first_line: 40,
    file: 104,
    name: 112,
    line_table: 120,
    characters: [48, 72],
};

const PYTHON_3_11: Layout = Layout {
    to_frame: &[56, 8],
    caller: 48,
    code: 32,
    instruction: Instruction::Pointer(56, 184),
    owner: None,
    locals: 72,
    stack: Stack::AfterLocals(76),
    context_slots: 1,
    loop_slots: 1,
    tuple_items: 24,
    first_line: 72,
    file: 112,
    name: 120,
    line_table: 136,
    characters: [48, 72],
};

const PYTHON_3_12: Layout = Layout {
    to_frame: &[56, 0],
    caller: 8,
    code: 0,
    instruction: Instruction::Pointer(56, 192),
    owner: Some((70, 3)),
    stack: Stack::AfterLocals(72),
    first_line: 68,
    characters: [40, 56],
    ..PYTHON_3_11
};

const PYTHON_3_13: Layout =
    Layout { to_frame: &[72], instruction: Instruction::Pointer(56, 200), ..PYTHON_3_12 };

const PYTHON_3_14: Layout = Layout {
    instruction: Instruction::Pointer(56, 208),
    owner: Some((74, 3)),
    locals: 80,
    context_slots: 2,
    tuple_items: 32,
    ..PYTHON_3_13
};

const PYTHON_3_15: Layout = Layout { loop_slots: 2, ..PYTHON_3_14 };

impl Layout {
    /// `None` for a version that is not known.
    pub fn of(version: (u32, u32)) -> Option<Self> {
        match version {
            (3, 10) => Some(PYTHON_3_10),
            (3, 11) => Some(PYTHON_3_11),
            (3, 12) => Some(PYTHON_3_12),
            (3, 13) => Some(PYTHON_3_13),
            (3, 14) => Some(PYTHON_3_14),
            (3, 15) => Some(PYTHON_3_15),
            _ => None,
        }
    }

    /// Zero for a thread that runs no Python.
    pub fn innermost_frame(&self, memory: &impl Memory, thread: usize) -> usize {
        self.to_frame.iter().fold(thread, |at, offset| {
            if at == 0 { 0 } else { memory.word(at.wrapping_add(*offset)) }
        })
    }

    /// Where a frame should hold the iterator of a `for` loop, given what lies beneath it.
    pub fn iterator_slot(
        &self,
        memory: &impl Memory,
        frame: usize,
        code: usize,
        beneath: Held,
    ) -> usize {
        let base = match self.stack {
            Stack::Pointer(at) => memory.word(frame + at),
            Stack::AfterLocals(at) => {
                frame + self.locals + 8 * memory.half_word(code + at) as usize
            }
        };
        let slot = beneath.iterators * self.loop_slots + beneath.contexts * self.context_slots;
        base.wrapping_add(8 * slot)
    }

    /// From 3.15, a loop over a list or the like has no iterator. That slot has the sequence, and the
    /// next one has the index of its next item.
    pub fn loop_index(&self, read: impl Fn(usize) -> usize, iterator_slot: usize) -> Option<i64> {
        let index = (self.loop_slots > 1).then(|| read(iterator_slot.wrapping_add(8)))?;
        (index & TAGS == TAGS).then_some(index as i64 >> TAGS.count_ones())
    }

    /// `None` for one of the interpreter's own frames.
    #[inline]
    pub fn position(&self, memory: &impl Memory, frame: usize) -> Option<Position> {
        let (code, offset) = self.instruction(memory, frame)?;
        let position = Position { offset, ..self.start_of(memory, code) };
        (!is_placeholder(&position)).then_some(position)
    }

    /// A frame's code object, and its instruction in that. `None` if it runs no code.
    #[inline]
    pub fn instruction(&self, memory: &impl Memory, frame: usize) -> Option<(usize, i32)> {
        if self.owner.is_some_and(|(at, minimum)| memory.byte(frame + at) >= minimum) {
            return None;
        }
        let code = untag(memory.word(frame + self.code));
        let offset = match self.instruction {
            Instruction::Index(at) => (memory.half_word(frame + at) as i32).wrapping_mul(2),
            Instruction::Pointer(at, start) => {
                memory.word(frame + at).wrapping_sub(code.wrapping_add(start)) as i32
            }
        };
        Some((code, offset))
    }

    /// The first instruction of a code object.
    #[inline]
    pub fn start_of(&self, memory: &impl Memory, code: usize) -> Position {
        Position {
            code,
            offset: 0,
            first_line: memory.half_word(code + self.first_line),
            file: memory.word(code + self.file),
            name: memory.word(code + self.name),
            line_table: memory.word(code + self.line_table),
        }
    }

    /// Whether each interpreter has a GIL. That came in 3.12, as did frames that run no code.
    pub fn has_own_gil(&self) -> bool {
        self.owner.is_some()
    }

    /// Whether line tables have columns.
    pub fn has_columns(&self) -> bool {
        matches!(self.instruction, Instruction::Pointer(..))
    }
}

/// From 3.13, a class that is called often has a frame put beneath that of its `__init__`. Its code
/// has no line, and that name for a file.
#[inline]
pub fn is_placeholder(position: &Position) -> bool {
    position.first_line == 0 && position.file == position.name
}

/// The address in a frame's reference.
#[inline]
pub fn untag(reference: usize) -> usize {
    reference & !TAGS
}
