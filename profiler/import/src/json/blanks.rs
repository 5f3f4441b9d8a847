//! Finds the bytes that a failing disk leaves in place of a block.
//!
//! A blank block that starts in one string and ends in another leaves valid syntax, and takes all
//! the events in between with it.

use memchr::{memchr, memmem};

/// What erased flash reads as. One such byte may be a name in the wrong encoding.
const ERASED: &[u8] = &[0xff; 16];

/// Whether `bytes` hold a zero, which no JSON does, or a run of erased bytes.
pub(super) fn is_blanked(bytes: &[u8]) -> bool {
    memchr(0, bytes).is_some() || memmem::find(bytes, ERASED).is_some()
}

/// Answers [`is_blanked`] for many short ranges. If there is no damage, it costs one long search.
pub(super) struct BlankBlocks<'a> {
    bytes: &'a [u8],
    clean_until: usize,
}

impl<'a> BlankBlocks<'a> {
    pub fn new(bytes: &'a [u8], from: usize, limit: usize) -> Self {
        let end = limit.clamp(from, bytes.len());
        Self { bytes, clean_until: if is_blanked(&bytes[from..end]) { from } else { end } }
    }

    #[inline]
    pub fn any_in(&self, start: usize, end: usize) -> bool {
        end > self.clean_until && is_blanked(&self.bytes[start..end])
    }
}
