//! Reads the frames of the process's other threads, while they run.

use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use dltop_cpython::{Blocks, Gil, Look, PythonThread};
use dltop_pytorch_core::samples::Span;
use dltop_pytorch_core::{Description, Position};

use super::frames::Python;
use crate::sys::library::Library;
use crate::sys::os;
use crate::sys::peek::Own;

static THREADS: OnceLock<Threads> = OnceLock::new();

pub struct Threads {
    reader: dltop_cpython::Threads<Own>,
    /// It lies within `_PyRuntime`, which is static.
    gil: Gil,
}

/// Finds the offsets from the calling thread, whose state is `own`. They are taken only if they read
/// one of its frames as `known` describes it.
pub(super) fn calibrate(
    python: &'static Python,
    own: usize,
    switch_interval: usize,
    (position, known): (Position, &Description),
) -> Option<()> {
    let process = Library::process();
    let (code_class, number) = (process.address(c"PyCode_Type")?, os::thread_number());
    let reader =
        dltop_cpython::Threads::around(Own, python.layout, code_class, own, |it| it == number)?;
    let gil = reader.find_gil(process.address(c"_PyRuntime")?, switch_interval)?;
    let code = reader.code(position)?;
    let Description { file, function, line, column, end_column } = known.clone();
    let fits = (code.file, code.function) == (file, function)
        && code.lines.at(position.offset) == Some(Span { line, column, end_column });
    fits.then(|| _ = THREADS.set(Threads { reader, gil }))
}

/// Whether Python no longer knows a thread.
pub(super) fn has_ended(os_thread: i32) -> bool {
    THREADS.get().is_some_and(|threads| {
        let mut listed = Vec::new();
        threads.list(&mut listed);
        listed.iter().all(|it| it.os_thread != os_thread)
    })
}

impl Threads {
    /// `None` if this Python's threads are not laid out as expected.
    pub fn get() -> Option<&'static Self> {
        THREADS.get()
    }

    pub fn gil(&self) -> Gil {
        self.gil
    }

    /// Brings `look` up to date. It fails if the thread changed its frames too much meanwhile.
    pub fn look(&self, memory: &Blocks<Own>, thread: PythonThread, look: &mut Look) -> Option<()> {
        self.reader.look(memory, thread, look, || self.gil_holder() == Some(thread.state))
    }

    fn gil_holder(&self) -> Option<usize> {
        // SAFETY: the GIL is static, and CPython itself uses these aligned fields atomically.
        unsafe {
            let locked = AtomicU32::from_ptr(self.gil.locked() as *mut u32).load(Relaxed);
            let holder = AtomicUsize::from_ptr(self.gil.holder() as *mut usize).load(Relaxed);
            (locked == 1).then_some(holder)
        }
    }
}

impl Deref for Threads {
    type Target = dltop_cpython::Threads<Own>;

    fn deref(&self) -> &Self::Target {
        &self.reader
    }
}
