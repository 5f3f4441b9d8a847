//! Sees calls of a few built-in functions, by changing the C function that each one runs.
//!
//! The Python objects stay the same, so nothing that inspects or traces the program can tell.

use std::ffi::c_int;
use std::mem;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::objects::{Arguments, Gil};
use super::samples::Samples;
use crate::sys::library::Library;
use crate::sys::peek::{Checked, Memory};

/// Where a function object, and a method descriptor, point to their `PyMethodDef`.
const DEFINITIONS: [usize; 2] = [16, 40];
/// Where that holds its C function, after its name.
const FUNCTION: usize = 8;
/// Where it holds its flags, and two of those.
const FLAGS: usize = 16;
const METH_KEYWORDS: u32 = 0x2;
const METH_FASTCALL: u32 = 0x80;
/// Where a class holds its `tp_init`, and the number by which `PyType_GetSlot` knows that.
const INITIALISER: usize = 296;
const INITIALISER_SLOT: c_int = 60;

/// No built-in function has more arguments. They travel in registers, so a function that
/// has fewer can be called with all five, and the result of any fits a word.
type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize) -> usize;

/// How a hook reads a function's [`Arguments`].
#[derive(PartialEq)]
pub enum Convention {
    Unread,
    /// The first is an object: the one argument, or a tuple of them.
    Object,
    /// An array of objects, the number of positional ones, and a tuple of the others' names.
    Array,
    /// An array of objects, and the number of positional ones. Names may follow.
    Positional,
}

/// What is done around a function. No part may panic.
pub trait Hook {
    const CONVENTION: Convention = Convention::Unread;
    /// Holds the function that was replaced.
    fn original() -> &'static AtomicUsize;
    /// # Safety
    ///
    /// The receiver and the arguments must be those of a call that CPython is making.
    unsafe fn before(_: Gil<'_>, _receiver: usize, _: Arguments) {}
    /// Runs after a function, which may have set an error.
    fn after() {}
    /// Runs after an initialiser that has succeeded.
    ///
    /// # Safety
    ///
    /// The object must be the one that was initialised.
    unsafe fn initialised(_: Gil<'_>, _object: usize) {}
}

pub struct Patcher<'a> {
    memory: &'a Checked,
    samples: &'a Samples,
    writable: Vec<Range<usize>>,
}

impl<'a> Patcher<'a> {
    pub fn new(memory: &'a Checked, samples: &'a Samples) -> Self {
        let mapping = |line: &str| {
            let ((start, end), access) = line
                .split_once(' ')
                .and_then(|(range, rest)| Some((range.split_once('-')?, rest)))?;
            let address = |text| usize::from_str_radix(text, 16).ok();
            access.starts_with("rw").then_some(address(start)?..address(end)?)
        };
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        Self {
            memory,
            samples,
            writable: String::from_utf8_lossy(&maps).lines().filter_map(mapping).collect(),
        }
    }

    /// Whether the function is now watched, or `None` if this torch has none of that name.
    pub fn function<H: Hook>(&self, name: &str) -> Option<bool> {
        unsafe extern "C-unwind" fn call<H: Hook>(
            a: usize,
            b: usize,
            c: usize,
            d: usize,
            e: usize,
        ) -> usize {
            // SAFETY: CPython calls this with the GIL held, with live arguments and no error set.
            // They go on as they came. Nothing is left to drop if the thread is ended in there.
            unsafe {
                H::before(Gil::assume(), a, [b, c, d]);
                let result = original::<H>()(a, b, c, d, e);
                H::after();
                result
            }
        }
        let (memory, object) = (self.memory, self.samples.functions.get(name)?);
        let is_named = |definition: &usize| {
            let text = memory.word(*definition);
            name.bytes()
                .chain([0])
                .enumerate()
                .all(|(at, byte)| memory.byte(text.wrapping_add(at)) == byte)
        };
        let definition =
            DEFINITIONS.iter().map(|offset| memory.word(object + offset)).find(is_named);
        let is_called_as_expected = |definition: &usize| {
            let flags = memory.half_word(definition + FLAGS);
            match H::CONVENTION {
                Convention::Unread => true,
                Convention::Object => flags & METH_FASTCALL == 0,
                Convention::Array => flags == METH_FASTCALL | METH_KEYWORDS,
                Convention::Positional => flags & !METH_KEYWORDS == METH_FASTCALL,
            }
        };
        let definition = definition.filter(is_called_as_expected);
        Some(definition.is_some_and(|it| self.replace::<H>(it + FUNCTION, call::<H>)))
    }

    /// Whether the construction of a `FileIO` is now watched.
    pub fn file_initialiser<H: Hook>(&self) -> bool {
        unsafe extern "C-unwind" fn call<H: Hook>(
            a: usize,
            b: usize,
            c: usize,
            d: usize,
            e: usize,
        ) -> usize {
            // SAFETY: as for a function. An initialiser that returns zero has set no error.
            unsafe {
                let result = original::<H>()(a, b, c, d, e);
                if result as c_int == 0 {
                    H::initialised(Gil::assume(), a);
                }
                result
            }
        }
        let class = self.samples.file_class;
        // SAFETY: the type is the function's in CPython's headers. Given a class and a valid
        // number it only reads, so it does without the GIL.
        let known = unsafe {
            let slot: Result<unsafe extern "C" fn(usize, c_int) -> usize, _> =
                Library::process().function(c"PyType_GetSlot");
            slot.map(|slot| slot(class, INITIALISER_SLOT))
        };
        known == Ok(self.memory.word(class + INITIALISER))
            && self.replace::<H>(class + INITIALISER, call::<H>)
    }

    fn replace<H: Hook>(&self, slot: usize, function: Function) -> bool {
        let original = self.memory.word(slot);
        let is_replaceable = original != 0
            && slot.is_multiple_of(8)
            && self.writable.iter().any(|range| range.contains(&slot));
        if is_replaceable {
            H::original().store(original, Ordering::Release);
            // SAFETY: the slot is an aligned, writable word that holds a function, and lives as
            // long as its module or class, which is never unloaded.
            unsafe { AtomicUsize::from_ptr(slot as *mut usize) }
                .store(function as usize, Ordering::Release);
        }
        is_replaceable
    }
}

/// # Safety
///
/// The hook must have been put in place.
unsafe fn original<H: Hook>() -> Function {
    // SAFETY: `replace` stored the function that it found.
    unsafe { mem::transmute(H::original().load(Ordering::Acquire)) }
}
