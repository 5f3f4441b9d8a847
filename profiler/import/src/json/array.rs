//! Reads the objects in part of an array, and recovers after broken ones.

use memchr::{memchr, memmem};

use super::blanks::BlankBlocks;
use super::{Cursor, ParseError};
use crate::error::Cause;

/// Names are what producers fail to escape, and the events that have such names are small.
const MAX_REPAIR_BYTES: usize = 256 << 10;
/// An object that is still open after this much, with events inside it, has lost its end.
const MAX_TRUSTED_BYTES: usize = 1 << 20;

/// The objects that an array is made of.
pub(crate) trait Element<'a>: Sized {
    /// A key, with its quotes, that each has once.
    const MARKER_KEY: &'static str;

    /// Reads one object. `None` if it is valid JSON, but not such an element.
    fn parse(cursor: &mut Cursor<'a>) -> Result<Option<Self>, ParseError>;
}

/// Gathers the elements of one part of an array, on one thread.
pub(crate) trait Piece<'a>: Default + Send {
    type Element: Element<'a>;

    fn push(&mut self, element: Self::Element);

    /// Elements are missing here.
    fn gap(&mut self) {}
}

/// Receives the pieces of an array in order.
pub(crate) trait Collector: Send {
    type Piece<'a>: Piece<'a>;

    fn take(&mut self, piece: Self::Piece<'_>) -> Result<(), Cause>;
}

/// Why a scan ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stop {
    /// The next element starts at or past the limit.
    #[default]
    Limit,
    /// The bytes ran out between elements.
    Drained,
    /// The bytes ran out inside an element.
    Cut,
    /// The bytes ran out after a broken element.
    Broken,
    Closed,
    TooDeep,
}

#[derive(Default)]
pub(super) struct Scan<P> {
    pub piece: P,
    pub stop: Stop,
    /// The offset to resume from.
    pub at: usize,
    pub kept: u64,
    pub repaired: u64,
    /// The offset of each range that was skipped, and how many elements it held.
    pub lost: Vec<(usize, u64)>,
}

/// Reads the elements that start from `from` up to `limit`. `is_at_end` says that no bytes follow.
pub(super) fn scan<'a, P: Piece<'a>>(
    bytes: &'a [u8],
    from: usize,
    limit: usize,
    is_at_end: bool,
) -> Scan<P> {
    let mut scan = Scan::<P> { at: from, ..Scan::default() };
    let mut search = Search::new(bytes, from);
    let blanks = BlankBlocks::new(bytes, from, limit);
    scan.stop = loop {
        let is_filler = |byte: &u8| matches!(byte, b' ' | b'\n' | b'\r' | b'\t' | b',');
        let Some(skipped) = bytes[scan.at..].iter().position(|byte| !is_filler(byte)) else {
            break Stop::Drained;
        };
        let start = scan.at + skipped;
        scan.at = start;
        if start >= limit {
            break Stop::Limit;
        }
        if bytes[start] == b']' {
            if !is_at_end && bytes.len() - start < MAX_REPAIR_BYTES {
                break Stop::Drained;
            }
            // Damage can leave a bracket between elements. `cat` can put a whole trace after it.
            let marks = bytes[start + 1..].iter().filter(|byte| !byte.is_ascii_whitespace());
            let next = search.whole::<P::Element>(start, bytes.len().min(start + MAX_REPAIR_BYTES));
            let opens_another =
                |next| memmem::find(&bytes[start..next], b"\"traceEvents\"").is_some();
            if next.is_none_or(opens_another) || marks.take(2).eq(b"}{") {
                break Stop::Closed;
            }
        }
        let mut cursor = Cursor::new(bytes, start);
        let error = match P::Element::parse(&mut cursor) {
            Ok(Some(_)) if blanks.any_in(start, cursor.at) => {
                scan.lose(bytes, start, cursor.at);
                continue;
            }
            Ok(Some(element)) => {
                scan.piece.push(element);
                scan.at = cursor.at;
                scan.kept += 1;
                continue;
            }
            // TensorFlow and JAX end the array with an empty object.
            Ok(None) if bytes[start + 1..cursor.at - 1].trim_ascii().is_empty() => {
                scan.at = cursor.at;
                continue;
            }
            Ok(None) => {
                scan.lose(bytes, start, cursor.at);
                continue;
            }
            Err(ParseError::TooDeep) => break Stop::TooDeep,
            Err(error) => error,
        };
        // Wait for more bytes: repairing a broken element may need them.
        if !is_at_end && bytes.len() - start < MAX_TRUSTED_BYTES {
            break Stop::Cut;
        }
        search.charge(cursor.at - start);
        match search.next::<P::Element>(start) {
            Some(Found { start: found, end, .. }) if blanks.any_in(found, end) => {
                scan.lose(bytes, start, end);
            }
            Some(Found { element, start: found, end, is_repaired }) => {
                scan.lose(bytes, start, found);
                scan.piece.push(element);
                scan.at = end;
                scan.kept += 1;
                scan.repaired += u64::from(is_repaired);
            }
            None if error == ParseError::Short => break Stop::Cut,
            None => break Stop::Broken,
        }
    };
    scan
}

impl<'a, P: Piece<'a>> Scan<P> {
    fn lose(&mut self, bytes: &[u8], start: usize, end: usize) {
        let count = count_in::<P::Element>(&bytes[start..end]);
        if count > 0 {
            self.piece.gap();
            self.lost.push((start, count));
        }
        self.at = end;
    }
}

/// How many elements some unreadable bytes held. Stray punctuation held none.
pub(super) fn count_in<'a, E: Element<'a>>(bytes: &[u8]) -> u64 {
    let is_punctuation = bytes.iter().all(|byte| b" \n\r\t,[]{}".contains(byte));
    (memmem::find_iter(bytes, E::MARKER_KEY).count() as u64).max((!is_punctuation).into())
}

/// The start of the first whole element from `from` on, which may prove to be inside another.
pub(super) fn guess_start<'a, E: Element<'a>>(bytes: &'a [u8], from: usize) -> Option<usize> {
    Search::new(bytes, from).whole::<E>(from, bytes.len().min(from + MAX_REPAIR_BYTES))
}

struct Found<E> {
    element: E,
    start: usize,
    end: usize,
    is_repaired: bool,
}

/// Tries each `{` for the start of an element, in time that is linear whatever the bytes are.
struct Search<'a> {
    bytes: &'a [u8],
    origin: usize,
    /// The bytes that failed attempts have scanned.
    wasted: usize,
}

impl<'a> Search<'a> {
    fn new(bytes: &'a [u8], origin: usize) -> Self {
        Self { bytes, origin, wasted: 0 }
    }

    fn charge(&mut self, bytes: usize) {
        self.wasted += bytes;
    }

    fn can_afford(&self, at: usize) -> bool {
        self.wasted < 16 * (at - self.origin + MAX_TRUSTED_BYTES)
    }

    fn next<E: Element<'a>>(&mut self, from: usize) -> Option<Found<E>> {
        let mut start = from;
        loop {
            start += memchr(b'{', &self.bytes[start..])?;
            let mut cursor = Cursor::new(self.bytes, start);
            if let Ok(Some(element)) = E::parse(&mut cursor) {
                return Some(Found { element, start, end: cursor.at, is_repaired: false });
            }
            self.charge(cursor.at - start);
            if !self.can_afford(start) {
                start = cursor.at.max(start + 1);
                continue;
            }
            let window = &self.bytes[..self.bytes.len().min(start + MAX_REPAIR_BYTES)];
            let mut cursor = Cursor::lenient(window, start);
            let repaired = E::parse(&mut cursor);
            let end = if repaired.as_ref().is_err_and(|error| *error == ParseError::Short) {
                window.len()
            } else {
                cursor.at
            };
            // A guess at the end of a string must not swallow the next element.
            if let Ok(Some(element)) = repaired
                && count_in::<E>(&self.bytes[start..end]) == 1
                && self.whole::<E>(start + 1, end).is_none()
            {
                return Some(Found { element, start, end, is_repaired: true });
            }
            self.charge(end - start);
            start += 1;
        }
    }

    fn whole<E: Element<'a>>(&mut self, from: usize, to: usize) -> Option<usize> {
        for start in memchr::memchr_iter(b'{', self.bytes.get(from..to)?).map(|at| from + at) {
            let mut cursor = Cursor::new(self.bytes, start);
            if let Ok(Some(_)) = E::parse(&mut cursor) {
                return Some(start);
            }
            self.charge(cursor.at - start);
            if !self.can_afford(start) {
                return None;
            }
        }
        None
    }
}
