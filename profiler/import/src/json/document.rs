//! Reads a whole file a window at a time: all cores parse one while the next is unpacked.

use std::io::Read;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;

use super::array::{self, Collector, Piece, Scan, Stop};
use super::blanks::is_blanked;
use super::{Cursor, Element, Form, Header, Losses, ParseError};

use crate::container::Contents;
use crate::error::{Cause, MAX_VALUE_BYTES};
use crate::{Progress, foreign};

const FIRST_BYTES: usize = 64 << 10;
const PIECE_BYTES: usize = 256 << 10;
const PIECES_PER_THREAD: usize = 8;
const MAX_WINDOW_BYTES: usize = 32 << 20;
/// Room before a window for the element that the last one ended in.
const MARGIN_BYTES: usize = 16 << 10;

const NO_EVENTS: &str = "it is JSON with no trace events in it";

/// A file whose header has been read.
pub(crate) struct Document {
    pub form: Form,
    pub header: Header,
    contents: Contents,
    window: Vec<u8>,
    /// How much of the window has been consumed.
    at: usize,
    /// The bytes of the contents up to the window's end.
    read_bytes: u64,
    is_at_end: bool,
}

impl Document {
    pub fn open(contents: Contents) -> Result<Self, Cause> {
        let form = Form::BareEvents;
        let header = Header::default();
        let window = Vec::new();
        let mut document =
            Self { form, header, contents, window, at: 0, read_bytes: 0, is_at_end: false };
        loop {
            document.grow()?;
            let (header, window) = (&mut document.header, &document.window);
            let mut cursor =
                Cursor::new(window, if window.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 });
            let first = cursor.peek();
            let found = match first {
                Ok(b'[') => Ok(Some((Form::BareEvents, cursor.at + 1))),
                Ok(b'{') => header.read(window, cursor.at + 1),
                Ok(_) => return Err(Cause::Foreign(foreign::recognise(window))),
                Err(error) => Err(error),
            };
            let found = match found {
                Err(ParseError::Invalid) => {
                    header.salvage(window).map(Some).ok_or(ParseError::Invalid)
                }
                found => found,
            };
            return match (found, header.foreign) {
                (Ok(Some((form, at))), _) => Ok(Self { form, at: at.max(cursor.at), ..document }),
                (_, Some(what)) => Err(Cause::Foreign(what)),
                (Err(ParseError::TooDeep), _) => Err(Cause::TooDeepInHeader),
                (Err(ParseError::Short), _) if !document.is_at_end => continue,
                (Err(ParseError::Invalid), _)
                    if !document.is_at_end && window.len() < PIECE_BYTES * 4 =>
                {
                    continue;
                }
                (Err(_), _) if first.is_err() && document.contents.damage.is_none() => {
                    Err(Cause::Empty)
                }
                (Err(ParseError::Short), _) => Err(Cause::CutInHeader),
                (Ok(None) | Err(ParseError::Invalid), _) => Err(Cause::Foreign(NO_EVENTS)),
            };
        }
    }

    /// The first elements, with nothing consumed. Refuses a bare array that starts with none.
    pub fn peek<'a, P: Piece<'a>>(&'a mut self) -> Result<P, Cause> {
        // A header may end just short of the window's end.
        let wanted =
            if self.form == Form::BareEvents { PIECE_BYTES * 4 } else { self.at + FIRST_BYTES };
        while !self.is_at_end && self.window.len() < wanted {
            self.grow()?;
        }
        let scan = array::scan::<P>(&self.window, self.at, self.at + FIRST_BYTES, true);
        match scan.stop {
            Stop::TooDeep => Err(Cause::TooDeep(self.file_offset(scan.at))),
            _ if self.form != Form::BareEvents || scan.kept > 0 => Ok(scan.piece),
            // The first event may be larger than the window.
            Stop::Cut if !self.is_at_end && scan.lost.is_empty() => Ok(scan.piece),
            Stop::Cut if scan.lost.is_empty() => Err(Cause::CutInHeader),
            _ => Err(Cause::Foreign(NO_EVENTS)),
        }
    }

    /// Passes every element to `collector`, and then reads the members that follow the array.
    pub fn read<C: Collector>(
        mut self,
        collector: &mut C,
        progress: &Progress,
    ) -> Result<(Header, Losses), Cause> {
        let (mut losses, mut next) = (Losses::default(), Vec::new());
        // The header may have swallowed the first events.
        losses.lose(0, is_blanked(&self.window[..self.at]).into());
        let stored_bytes = self.contents.stored_bytes();
        let usual = rayon::current_num_threads() * PIECES_PER_THREAD * PIECE_BYTES;
        let stop = loop {
            progress.check()?;
            // A window that doubles keeps the time linear when an element is larger than it.
            let wanted =
                usual.min(MAX_WINDOW_BYTES).max(self.window.len().saturating_sub(self.at + usual));
            let (window, from, is_at_end) = (&self.window, self.at, self.is_at_end);
            let offset = self.read_bytes.wrapping_sub(window.len() as u64);
            let (parsed, more) = rayon::join(
                || parse(window, from, is_at_end, offset, collector, &mut losses),
                || {
                    fill(
                        &mut self.contents,
                        &mut next,
                        MARGIN_BYTES,
                        if is_at_end { 0 } else { wanted },
                    )
                },
            );
            let ((stop, at), more) = (parsed?, more?);
            let stored = stored_bytes.load(Relaxed);
            progress.read(stored - mem::replace(&mut losses.stored_bytes, stored), true);

            let file_offset = offset.wrapping_add(at as u64);
            let rest = &self.window[at..];
            if let Some(start) = MARGIN_BYTES.checked_sub(rest.len()) {
                next[start..MARGIN_BYTES].copy_from_slice(rest);
                self.at = start;
                mem::swap(&mut self.window, &mut next);
            } else {
                self.window.drain(..at);
                self.window.extend_from_slice(&next[MARGIN_BYTES..]);
                self.at = 0;
            }
            self.read_bytes += more as u64;
            self.is_at_end = more < wanted;
            match stop {
                Stop::TooDeep => return Err(Cause::TooDeep(file_offset)),
                _ if is_at_end || stop == Stop::Closed => break stop,
                _ if self.window.len() - self.at - more <= MAX_VALUE_BYTES => {}
                Stop::Broken => break stop,
                _ => return Err(Cause::TooLong(file_offset)),
            }
        };
        self.finish::<<C::Piece<'_> as Piece<'_>>::Element>(stop, &mut losses)?;
        Ok((self.header, losses))
    }

    fn finish<'a, E: Element<'a>>(&mut self, stop: Stop, losses: &mut Losses) -> Result<(), Cause> {
        let file_offset = self.file_offset(self.at);
        let cut = Some(format!("it is cut short at byte {}", self.read_bytes));
        losses.ending = match (stop, self.form) {
            (Stop::Closed, Form::BareEvents) => None,
            (Stop::Closed, _) => {
                while !self.is_at_end && self.window.len() - self.at < MAX_VALUE_BYTES {
                    self.grow()?;
                }
                match self.header.read(&self.window, self.at + 1) {
                    // Anything past the limit is of no use to dltop, such as source text.
                    Err(ParseError::Short) if !self.is_at_end => None,
                    Err(ParseError::Short) => Some("it is cut short after its events".to_owned()),
                    _ => (self.header.salvage(&self.window[self.at..]).is_some())
                        .then(|| format!("a second trace after byte {file_offset} was not read"))
                        .or_else(|| unread::<E>(&self.window[self.at..], file_offset)),
                }
            }
            (Stop::Cut | Stop::Broken, _) => {
                losses.lose(file_offset, array::count_in::<E>(&self.window[self.at..]));
                if stop == Stop::Cut {
                    cut
                } else {
                    Some(format!("nothing after byte {file_offset} can be read"))
                }
            }
            (_, Form::BareEvents) => {
                losses.is_left_open = true;
                None
            }
            _ => cut,
        };
        losses.ending = self.contents.damage.take().or(losses.ending.take());
        Ok(())
    }

    fn file_offset(&self, at: usize) -> u64 {
        self.read_bytes - (self.window.len() - at) as u64
    }

    /// Doubles the window.
    fn grow(&mut self) -> Result<(), Cause> {
        let (length, held) = (self.window.len(), self.window.len() - self.at);
        if held >= MAX_VALUE_BYTES {
            return Err(Cause::TooLong(self.file_offset(self.at)));
        }
        let wanted = held.max(FIRST_BYTES).min(MAX_VALUE_BYTES - held);
        let more = fill(&mut self.contents, &mut self.window, length, wanted)?;
        self.read_bytes += more as u64;
        self.is_at_end = more < wanted;
        Ok(())
    }
}

/// Returns a message if damage closed the array early and elements follow it.
fn unread<'a, E: Element<'a>>(rest: &[u8], file_offset: u64) -> Option<String> {
    let is_whole = Header::default().read(rest, 1).is_ok() && rest.trim_ascii_end().ends_with(b"}");
    let has_elements = || memchr::memmem::find(rest, E::MARKER_KEY.as_bytes()).is_some();
    (!is_whole && has_elements())
        .then(|| format!("the events after byte {file_offset} were not read"))
}

/// Reads up to `wanted` bytes into `buffer` after its first `kept`, and returns how many it read.
fn fill(
    contents: &mut Contents,
    buffer: &mut Vec<u8>,
    kept: usize,
    wanted: usize,
) -> Result<usize, Cause> {
    buffer.resize(kept + wanted, 0);
    let mut end = kept;
    while end < buffer.len() {
        match contents.read(&mut buffer[end..]) {
            Ok(0) => break,
            Ok(count) => end += count,
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error.into()),
        }
    }
    buffer.truncate(end);
    Ok(end - kept)
}

/// Parses a window in parallel. Each thread starts at a guessed element boundary. A piece is kept
/// only if the previous one ended exactly there, so the result equals that of reading in order.
fn parse<'a, C: Collector>(
    window: &'a [u8],
    mut at: usize,
    is_at_end: bool,
    offset: u64,
    collector: &mut C,
    losses: &mut Losses,
) -> Result<(Stop, usize), Cause> {
    let guess = array::guess_start::<<C::Piece<'a> as Piece<'a>>::Element>;
    let mut starts = vec![at];
    starts.extend(
        (at..window.len()).step_by(PIECE_BYTES).skip(1).filter_map(|near| guess(window, near)),
    );
    starts.push(usize::MAX);
    let scan = |from, limit| array::scan::<C::Piece<'a>>(window, from, limit, is_at_end);
    let scans: Vec<_> = starts.par_windows(2).map(|pair| scan(pair[0], pair[1])).collect();
    for (pair, guessed) in starts.windows(2).zip(scans) {
        let Scan { piece, stop, at: end, kept, repaired, lost } =
            if pair[0] == at { guessed } else { scan(at, pair[1]) };
        collector.take(piece)?;
        losses.kept += kept;
        losses.repaired += repaired;
        at = end;
        lost.into_iter().for_each(|(at, count)| losses.lose(offset.wrapping_add(at as u64), count));
        if stop != Stop::Limit {
            return Ok((stop, at));
        }
    }
    Ok((Stop::Drained, at))
}
