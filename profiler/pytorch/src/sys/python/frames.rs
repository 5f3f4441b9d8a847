//! Reads the calling thread's Python frames, without the GIL.
//!
//! Only its own thread changes a frame, and that thread is here, inside a call from the innermost
//! one. The frames keep their code objects alive, and those keep their strings, which never change.

use std::ffi::c_int;
use std::sync::OnceLock;

use dltop_cpython::MAX_DEPTH;
use dltop_loops::Held;
use dltop_pytorch_core::{Description, IMPORTER, Position};
use serde::Deserialize;

use super::iterators::Iterators;
use super::layout::{self, Layout};
use super::objects::{Gil, Object};
use super::text::Strings;
use super::threads;
use crate::sys::library::Library;
use crate::sys::peek::{Checked, Direct, Memory};
use crate::sys::{Failure, os};

const MIN_PAGE_BYTES: usize = 4096;

static PYTHON: OnceLock<Python> = OnceLock::new();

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
    /// The code that every call of an `nn.Module` runs, which the Python side keeps alive. Its first
    /// local is the module, and is never rebound.
    module_call: usize,
    /// `sys.getswitchinterval()`, in microseconds.
    switch_interval: usize,
}

type Locate =
    unsafe extern "C" fn(usize, c_int, *mut c_int, *mut c_int, *mut c_int, *mut c_int) -> c_int;

/// A CPython whose layout has been checked.
pub struct Python {
    pub(super) layout: Layout,
    iterators: Iterators,
    strings: Strings,
    module_call: usize,
    this_thread: unsafe extern "C" fn() -> usize,
    line_of: unsafe extern "C" fn(usize, c_int) -> c_int,
    location_of: Option<Locate>,
}

/// Room for a thread's frames, which saves allocating it for each op.
#[derive(Default)]
pub struct FrameBuffer {
    positions: Vec<Position>,
    addresses: Vec<usize>,
    /// The thread's `PyThreadState`.
    thread_state: usize,
    os_thread: OnceLock<i32>,
}

/// A frame that another thread can look for.
#[derive(Clone, Copy, PartialEq)]
pub struct Anchor {
    os_thread: i32,
    thread_state: usize,
    /// The thread's outermost frame.
    root: usize,
    frame: usize,
    code: usize,
}

impl FrameBuffer {
    /// A number that tells one of those frames from all others that are alive.
    pub fn address(&self, depth: usize) -> Option<usize> {
        self.addresses.get(depth).copied()
    }

    /// One of the calling thread's frames, as they were last read.
    pub fn anchor(&self, depth: usize) -> Option<Anchor> {
        let (frame, code) = (*self.addresses.get(depth)?, self.positions[depth].code);
        let (thread_state, root) = (self.thread_state, self.addresses[0]);
        Some(Anchor {
            os_thread: *self.os_thread.get_or_init(os::thread_number),
            thread_state,
            root,
            frame,
            code,
        })
    }
}

/// The calling thread's frames, which stay as they are for `'a`. A depth counts from the outermost.
#[derive(Clone, Copy)]
pub struct Frames<'a> {
    python: &'a Python,
    buffer: &'a FrameBuffer,
    memory: Direct<'a>,
}

/// Takes the layout for this version, if it reads the calling frames as Python describes them.
pub fn calibrate(known: &KnownFrames) -> Result<(), Failure> {
    let (major, minor) = known.version;
    let layout = Layout::of(known.version)
        .ok_or_else(|| format!("the probe does not know Python {major}.{minor}"))?;
    let process = Library::process();
    // SAFETY: each type is the function's in CPython's public headers, with pointers as words.
    let python = unsafe {
        Python {
            layout,
            iterators: Iterators::find(&process, known.version),
            strings: Strings::find(&process)?,
            module_call: known.module_call,
            this_thread: process.function(c"PyGILState_GetThisThreadState")?,
            line_of: process.function(c"PyCode_Addr2Line")?,
            location_of: process.function(c"PyCode_Addr2Location").ok(),
        }
    };
    let memory = Checked::open()?;
    let mut buffer = FrameBuffer::default();
    python.walk(&memory, &mut buffer);
    let fits = buffer.positions.iter().rev().nth(known.depth).is_some_and(|&position| {
        let Position { code, file, name, first_line, .. } = position;
        let receiver = python.first_local(&memory, buffer.addresses[buffer.addresses.len() - 1]);
        (code, file, name, first_line) == (known.code, known.file, known.name, known.first_line)
            && receiver == known.receiver
            // SAFETY: the addresses have just proved to be those of the live objects that Python named.
            && unsafe {
                python.describe(position).line == known.line
                    && Object::new(receiver).is_some_and(|it| it.class_name() == known.receiver_class)
            }
    });
    if !fits {
        return Err("this Python's frames are not laid out as expected".into());
    }
    let python = PYTHON.get_or_init(|| python);
    let position = buffer.positions[buffer.positions.len() - 1 - known.depth];
    // SAFETY: the same as above.
    let description = unsafe { python.describe(position) };
    threads::calibrate(
        python,
        buffer.thread_state,
        known.switch_interval,
        (position, &description),
    );
    Ok(())
}

impl Python {
    /// The process's Python, once it is calibrated.
    pub fn get() -> Option<&'static Self> {
        PYTHON.get()
    }

    /// Lends the calling thread's frames to `body`. The thread cannot return to them meanwhile.
    #[inline]
    pub fn with_frames<T>(
        &self,
        buffer: &mut FrameBuffer,
        body: impl FnOnce(Frames<'_>) -> T,
    ) -> T {
        // SAFETY: the layout passed its check, and the module's note says why the frames are alive.
        let memory = unsafe { Direct::new() };
        self.walk(&memory, buffer);
        body(Frames { python: self, buffer, memory })
    }

    /// Whether the calling thread is starting the call of an `nn.Module`, and is inside no other's.
    #[inline]
    pub fn is_calling_an_outermost_module(&self) -> bool {
        let mut is_module_call = self.module_calls();
        is_module_call.nth(1) == Some(true) && !is_module_call.any(|it| it)
    }

    /// Whether the calling thread is inside the call of an `nn.Module`.
    pub fn is_in_a_module(&self) -> bool {
        self.module_calls().any(|it| it)
    }

    /// Whether each of the calling thread's frames is the call of a module, from the innermost.
    #[inline]
    fn module_calls(&self) -> impl Iterator<Item = bool> {
        // SAFETY: the same as in `with_frames` and `walk`.
        let (memory, thread) = unsafe { (&const { Direct::new() }, (self.this_thread)()) };
        let frames = self.callers(memory, self.layout.innermost_frame(memory, thread));
        let codes = frames.filter_map(|it| self.layout.instruction(memory, it));
        codes.map(|(code, _)| code == self.module_call)
    }

    /// Whether the calling thread's innermost function has one of these names.
    pub fn is_running_one_of(&self, functions: &[&str]) -> bool {
        // SAFETY: the same as in `with_frames` and `walk`.
        let (memory, thread) = unsafe { (Direct::new(), (self.this_thread)()) };
        let frame = self.callers(&memory, self.layout.innermost_frame(&memory, thread)).next();
        frame.and_then(|it| self.layout.position(&memory, it)).is_some_and(|position| {
            // SAFETY: the frame keeps the name of its function alive.
            let name = || unsafe { self.strings.characters(position.name) };
            functions.iter().any(|function| name().eq(function.chars()))
        })
    }

    /// Whether a thread has ended, or has surely returned from a frame. That thread may be running,
    /// so a chain of frames counts only if it leads to the thread's outermost one.
    pub fn has_left(&self, memory: &Checked, anchor: &Anchor) -> bool {
        let innermost = self.layout.innermost_frame(memory, anchor.thread_state);
        match self.callers(memory, innermost).find(|it| [anchor.frame, anchor.root].contains(it)) {
            _ if !os::has_thread(anchor.os_thread) => true,
            Some(frame) if frame == anchor.frame => {
                let code = layout::untag(memory.word(frame + self.layout.code));
                code != anchor.code && code != 0
            }
            Some(_) => true,
            // On a busy machine a thread can outlive its Python state.
            None => innermost == 0 && threads::has_ended(anchor.os_thread),
        }
    }

    /// A frame, and those that have called it.
    #[inline]
    fn callers(&self, memory: &impl Memory, frame: usize) -> impl Iterator<Item = usize> {
        let caller = move |frame: &usize| Some(memory.word(frame.wrapping_add(self.layout.caller)));
        let frames = std::iter::successors(Some(frame).filter(|it| *it != 0), move |it| {
            caller(it).filter(|it| *it != 0)
        });
        frames.take(MAX_DEPTH)
    }

    /// # Safety
    ///
    /// `position` must be that of a live frame.
    unsafe fn describe(&self, position: Position) -> Description {
        let Position { code, offset, file, name, .. } = position;
        let [mut line, mut column, mut end_line, mut end_column] = [-1; 4];
        // SAFETY: the frame keeps its code object and that object's strings alive. The functions
        // only read its constant line table.
        let (file, function) = unsafe {
            match self.location_of {
                Some(locate) => {
                    locate(code, offset, &mut line, &mut column, &mut end_line, &mut end_column);
                }
                None => line = (self.line_of)(code, offset),
            }
            (self.strings.characters(file).collect(), self.strings.characters(name).collect())
        };
        let from_one = |column: c_int| column.saturating_add(1).max(0) as u32;
        Description {
            file,
            function,
            line: line.max(0) as u32,
            column: from_one(column),
            end_column: if end_line == line { from_one(end_column) } else { 0 },
        }
    }

    fn first_local(&self, memory: &impl Memory, frame: usize) -> usize {
        layout::untag(memory.word(frame + self.layout.locals))
    }

    fn walk(&self, memory: &impl Memory, buffer: &mut FrameBuffer) {
        let FrameBuffer { positions, addresses, thread_state, .. } = buffer;
        positions.clear();
        addresses.clear();
        // SAFETY: it reads a thread-local, and is documented to work without the GIL.
        *thread_state = unsafe { (self.this_thread)() };
        let mut address = self.layout.innermost_frame(memory, *thread_state);
        while address != 0 && positions.len() < MAX_DEPTH {
            if let Some(position) = self.layout.position(memory, address) {
                positions.push(position);
                addresses.push(address);
            }
            address = memory.word(address + self.layout.caller);
        }
        positions.reverse();
        addresses.reverse();
    }
}

impl<'a> Frames<'a> {
    /// Outermost first.
    pub fn positions(self) -> &'a [Position] {
        &self.buffer.positions
    }

    pub fn describe(self, depth: usize) -> Description {
        // SAFETY: it is the position of one of these frames.
        unsafe { self.python.describe(self.buffer.positions[depth]) }
    }

    /// Each frame, innermost first.
    pub fn descriptions(self) -> impl Iterator<Item = Description> {
        (0..self.buffer.positions.len()).rev().map(move |depth| self.describe(depth))
    }

    /// Whether any frame is importing a module.
    pub fn is_importing(self) -> bool {
        self.positions().iter().rev().any(|position| {
            // SAFETY: the frame keeps the name of its file alive.
            let file = unsafe { self.python.strings.characters(position.file) };
            file.take(IMPORTER.len()).eq(IMPORTER.chars())
        })
    }

    /// The `nn.Module`s that are being called, outermost first.
    pub fn modules(self) -> impl Iterator<Item = Object<'a>> {
        let frames = self.positions().iter().zip(&self.buffer.addresses);
        let calls = frames.filter(move |(position, _)| position.code == self.python.module_call);
        // SAFETY: a frame of that code keeps its module alive in its first local.
        calls.filter_map(move |(_, &frame)| unsafe {
            Object::new(self.python.first_local(&self.memory, frame))
        })
    }

    /// The value of a local variable of the frame at `depth`.
    pub(super) fn local(self, gil: Gil<'a>, depth: usize, name: &str) -> Option<Object<'a>> {
        let locals = self.buffer.addresses[depth] + self.python.layout.locals;
        // SAFETY: a frame keeps its code alive, and has a slot for each of that code's variables.
        // A slot is empty, or keeps its object alive.
        unsafe {
            let index = Object::new(self.buffer.positions[depth].code)?.local_index(gil, name)?;
            Object::new(layout::untag(self.memory.word(locals + 8 * index)))
        }
    }

    /// Each local variable of that frame that has a value.
    pub(super) fn locals(self, gil: Gil<'a>, depth: usize) -> Vec<(String, Object<'a>)> {
        let locals = self.buffer.addresses[depth] + self.python.layout.locals;
        // SAFETY: the same as in `local`.
        unsafe {
            let code = Object::new(self.buffer.positions[depth].code);
            let names = code.map(|code| code.local_names(gil)).unwrap_or_default().into_iter();
            let value =
                |index: usize| Object::new(layout::untag(self.memory.word(locals + 8 * index)));
            names.enumerate().filter_map(|(index, name)| Some((name, value(index)?))).collect()
        }
    }

    /// Whether the frame at `depth` runs a function of this name, in a file whose path ends so.
    pub fn runs(self, depth: usize, function: &str, file: &str) -> bool {
        self.buffer.positions.get(depth).is_some_and(|position| {
            // SAFETY: the frame keeps the names of its function and its file alive.
            let [name, path] = [position.name, position.file]
                .map(|it| unsafe { self.python.strings.characters(it) });
            name.eq(function.chars()) && path.collect::<String>().ends_with(file)
        })
    }

    /// A number that rises with each pass of a `for` loop of the frame at `depth`, given what lies
    /// beneath the loop's iterator on the frame's value stack. It takes several system calls.
    pub fn progress(self, memory: &Checked, depth: usize, beneath: Held) -> Option<i64> {
        let (frame, code) = (self.buffer.addresses[depth], self.buffer.positions[depth].code);
        let layout = &self.python.layout;
        // The source gives the slot, and may not be that of this code. But a frame's own page is mapped.
        let slot = layout.iterator_slot(&self.memory, frame, code, beneath);
        let read = |slot: usize| match slot / MIN_PAGE_BYTES == frame / MIN_PAGE_BYTES {
            true => self.memory.word(slot),
            false => memory.word(slot),
        };
        let of_iterator =
            || self.python.iterators.progress(memory, layout, layout::untag(read(slot)));
        layout.loop_index(read, slot).or_else(of_iterator)
    }
}
