//! Reads Python's strings, without the GIL.

use crate::sys::Failure;
use crate::sys::library::Library;

pub struct Strings {
    length: unsafe extern "C" fn(usize) -> isize,
    character: unsafe extern "C" fn(usize, isize) -> u32,
}

impl Strings {
    pub fn find(process: &Library) -> Result<Self, Failure> {
        // SAFETY: each type is the function's in CPython's public headers, with pointers as words.
        unsafe {
            let length = process.function(c"PyUnicode_GetLength")?;
            Ok(Self { length, character: process.function(c"PyUnicode_ReadChar")? })
        }
    }

    /// # Safety
    ///
    /// `string` must be a `str` that is alive for as long as the result is used.
    pub unsafe fn characters(&self, string: usize) -> impl Iterator<Item = char> {
        // SAFETY: the caller's contract. Every index is in range, so neither call sets an error,
        // which is the only thing that they would need the GIL for.
        let codes =
            unsafe { (0..(self.length)(string)).map(move |at| (self.character)(string, at)) };
        codes.map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
    }
}
