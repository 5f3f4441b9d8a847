//! Reads the calling thread's Python frames, without the GIL.
//!
//! Only its own thread changes a frame, and that thread is here, inside a call from the innermost
//! one. The frames keep their code objects, and those keep their strings, which never change.

mod iterators;
mod layout;
pub mod methods;
mod objects;

use std::ffi::{CStr, c_char, c_int};

use serde::Deserialize;

use crate::Failure;
use crate::library::Library;
use crate::peek::{Checked, Direct, Memory};
use layout::Layout;
pub use objects::{Gil, Objects};

/// How the names of the files of Python's import machinery start.
pub const IMPORTER: &str = "<frozen importlib";

/// Where a frame stands. A freed code object's address may be reused, so more goes into the key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    pub code: usize,
    /// The instruction, in bytes from the start of the code.
    pub offset: i32,
    first_line: u32,
    file: usize,
    name: usize,
    line_table: usize,
}

/// A frame of the calling thread. After the callback that found it, only checked reads may use it.
#[derive(Clone, Copy)]
pub struct Frame {
    pub position: Position,
    address: usize,
}

/// A frame in words.
pub struct Description {
    pub file: String,
    pub function: String,
    pub line: u32,
    pub column: u32,
    pub end_column: u32,
}

/// What Python says of the frames that are making the request.
#[derive(Deserialize)]
pub struct KnownFrames {
    version: (u32, u32),
    receiver: usize,
    receiver_class: String,
    depth: usize,
    code: usize,
    file: usize,
    name: usize,
    first_line: u32,
    line: u32,
}

type Locate =
    unsafe extern "C" fn(usize, c_int, *mut c_int, *mut c_int, *mut c_int, *mut c_int) -> c_int;

pub struct Python {
    layout: Layout,
    iterators: Vec<(usize, iterators::Counter)>,
    this_thread: unsafe extern "C" fn() -> usize,
    line_of: unsafe extern "C" fn(usize, c_int) -> c_int,
    location_of: Option<Locate>,
    text_length: unsafe extern "C" fn(usize) -> isize,
    character: unsafe extern "C" fn(usize, isize) -> u32,
}

impl Python {
    /// Takes the layout for this version, if it reads the calling frames as Python describes them.
    pub fn checked(known: &KnownFrames) -> Result<Self, Failure> {
        let (major, minor) = known.version;
        let layout = Layout::of(known.version)
            .ok_or_else(|| format!("the probe does not know Python {major}.{minor}"))?;
        let process = Library::process();
        // SAFETY: each type is the function's in CPython's public headers, with pointers as words.
        let python = unsafe {
            Self {
                layout,
                iterators: iterators::classes(&process, known.version),
                this_thread: process.function(c"PyGILState_GetThisThreadState")?,
                line_of: process.function(c"PyCode_Addr2Line")?,
                location_of: process.function(c"PyCode_Addr2Location").ok(),
                text_length: process.function(c"PyUnicode_GetLength")?,
                character: process.function(c"PyUnicode_ReadChar")?,
            }
        };
        let (memory, mut frames) = (Checked::open()?, Vec::new());
        python.walk(&memory, &mut frames);
        let fits = frames.get(known.depth).is_some_and(|frame| {
            let Position { code, file, name, first_line, .. } = frame.position;
            (code, file, name, first_line) == (known.code, known.file, known.name, known.first_line)
                && python.describe(frame).line == known.line
                && python.receiver_in(&memory, &frames[0]) == known.receiver
                && python.class_name(known.receiver) == known.receiver_class
        });
        fits.then_some(python)
            .ok_or_else(|| "this Python's frames are not laid out as expected".into())
    }

    /// Fills `frames` with the calling thread's, outermost first.
    pub fn frames(&self, frames: &mut Vec<Frame>) {
        // SAFETY: the layout passed its check, and the module's note says why the frames are alive.
        self.walk(&unsafe { Direct::new() }, frames);
        frames.reverse();
    }

    /// The address of the first argument of a frame that never rebinds it: a method's `self`.
    pub fn receiver(&self, frame: &Frame) -> usize {
        // SAFETY: as in `frames`.
        self.receiver_in(&unsafe { Direct::new() }, frame)
    }

    /// The address of the class of a [`Python::receiver`].
    pub fn class(&self, receiver: usize) -> usize {
        // SAFETY: the frame keeps its receiver alive, and every object starts with this header.
        unsafe { Direct::new() }.word(receiver + layout::OBJECT_TYPE)
    }

    pub fn class_name(&self, receiver: usize) -> String {
        // SAFETY: an object keeps its class alive, and a class's name is a C string.
        let name = unsafe {
            CStr::from_ptr(
                Direct::new().word(self.class(receiver) + layout::TYPE_NAME) as *const c_char
            )
        };
        name.to_string_lossy().into_owned()
    }

    pub fn describe(&self, frame: &Frame) -> Description {
        let Position { code, offset, file, name, .. } = frame.position;
        let [mut line, mut column, mut end_line, mut end_column] = [-1; 4];
        // SAFETY: the code object is alive, and these functions only read its constant line table.
        unsafe {
            match self.location_of {
                Some(locate) => {
                    _ = locate(
                        code,
                        offset,
                        &mut line,
                        &mut column,
                        &mut end_line,
                        &mut end_column,
                    );
                }
                None => line = (self.line_of)(code, offset),
            }
        }
        let from_one = |column: c_int| column.saturating_add(1).max(0) as u32;
        Description {
            file: self.text(file),
            function: self.text(name),
            line: line.max(0) as u32,
            column: from_one(column),
            end_column: if end_line == line { from_one(end_column) } else { 0 },
        }
    }

    /// Whether any of the frames is importing a module.
    pub fn is_importing(&self, frames: &[Frame]) -> bool {
        frames.iter().rev().any(|frame| {
            self.characters(frame.position.file).take(IMPORTER.len()).eq(IMPORTER.chars())
        })
    }

    fn text(&self, string: usize) -> String {
        self.characters(string).collect()
    }

    fn characters(&self, string: usize) -> impl Iterator<Item = char> {
        // SAFETY: it is a live `str` and every index is in range, so neither call sets an error,
        // which is the only thing that they would need the GIL for.
        let codes =
            unsafe { (0..(self.text_length)(string)).map(move |at| (self.character)(string, at)) };
        codes.map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
    }

    fn receiver_in(&self, memory: &impl Memory, frame: &Frame) -> usize {
        layout::untag(memory.word(frame.address + self.layout.locals))
    }

    fn walk(&self, memory: &impl Memory, frames: &mut Vec<Frame>) {
        frames.clear();
        // SAFETY: it reads a thread-local, and is documented to work without the GIL.
        let thread = unsafe { (self.this_thread)() };
        let mut address = self.layout.innermost_frame(memory, thread);
        while address != 0 && frames.len() < layout::DEEPEST {
            frames.extend(
                self.layout.position(memory, address).map(|position| Frame { position, address }),
            );
            address = memory.word(address + self.layout.caller);
        }
    }
}
