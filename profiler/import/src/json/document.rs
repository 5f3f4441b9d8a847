//! Reads a whole file a window at a time: all cores parse one while the next is unpacked.

use std::io::Read;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;

use super::array::{self, Collector, Piece, Scan, Stop};
use super::blanks::is_blanked;
use super::{Cursor, Element, Fault, Form, Header, Losses};

use crate::container::Contents;
use crate::error::{Cause, LONGEST_VALUE_BYTES};
use crate::{Progress, foreign};

const FIRST_BYTES: usize = 64 << 10;
const PIECE_BYTES: usize = 256 << 10;
const PIECES_PER_THREAD: usize = 8;
const MOST_WINDOW_BYTES: usize = 32 << 20;
/// Room before a window for the element that the last one ended in.
const MARGIN_BYTES: usize = 16 << 10;

const NO_EVENTS: &str = "it is JSON with no trace events in it";

/// A file whose header has been read.
pub(crate) struct Document {
    pub form: Form,
    pub header: Header,
    contents: Contents,
    window: Vec<u8>,
    /// How much of the window is done with.
    at: usize,
    /// The bytes of the contents up to the window's end.
    read_bytes: u64,
    is_all: bool,
}

impl Document {
    pub fn open(contents: Contents) -> Result<Self, Cause> {
        let (form, header, window) = (Form::BareEvents, Header::default(), Vec::new());
        let mut document =
            Self { form, header, contents, window, at: 0, read_bytes: 0, is_all: false };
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
                Err(fault) => Err(fault),
            };
            let found = match found {
                Err(Fault::Invalid) => header.salvage(window).map(Some).ok_or(Fault::Invalid),
                found => found,
            };
            return match (found, header.foreign) {
                (Ok(Some((form, at))), _) => Ok(Self { form, at: at.max(cursor.at), ..document }),
                (_, Some(what)) => Err(Cause::Foreign(what)),
                (Err(Fault::TooDeep), _) => Err(Cause::TooDeepInHeader),
                (Err(Fault::Short), _) if !document.is_all => continue,
                (Err(Fault::Invalid), _) if !document.is_all && window.len() < PIECE_BYTES * 4 => {
                    continue;
                }
                (Err(_), _) if first.is_err() && document.contents.damage.is_none() => {
                    Err(Cause::Empty)
                }
                (Err(Fault::Short), _) => Err(Cause::CutInHeader),
                (Ok(None) | Err(Fault::Invalid), _) => Err(Cause::Foreign(NO_EVENTS)),
            };
        }
    }

    /// The first elements, with nothing consumed. Refuses a bare array that starts with none.
    pub fn peek<'a, P: Piece<'a>>(&'a mut self) -> Result<P, Cause> {
        // A header may end just short of the window's end.
        let wanted =
            if self.form == Form::BareEvents { PIECE_BYTES * 4 } else { self.at + FIRST_BYTES };
        while !self.is_all && self.window.len() < wanted {
            self.grow()?;
        }
        let scan = array::scan::<P>(&self.window, self.at, self.at + FIRST_BYTES, true);
        match scan.stop {
            Stop::TooDeep => Err(Cause::TooDeep(self.place(scan.at))),
            _ if self.form != Form::BareEvents || scan.kept > 0 => Ok(scan.piece),
            // The first event may be larger than all that is in sight.
            Stop::Cut if !self.is_all && scan.lost.is_empty() => Ok(scan.piece),
            Stop::Cut if scan.lost.is_empty() => Err(Cause::CutInHeader),
            _ => Err(Cause::Foreign(NO_EVENTS)),
        }
    }

    /// Hands `collector` every element, and reads what follows them.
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
                usual.min(MOST_WINDOW_BYTES).max(self.window.len().saturating_sub(self.at + usual));
            let (window, from, is_all) = (&self.window, self.at, self.is_all);
            let offset = self.read_bytes.wrapping_sub(window.len() as u64);
            let (parsed, more) = rayon::join(
                || parse(window, from, is_all, offset, collector, &mut losses),
                || {
                    fill(
                        &mut self.contents,
                        &mut next,
                        MARGIN_BYTES,
                        if is_all { 0 } else { wanted },
                    )
                },
            );
            let ((stop, at), more) = (parsed?, more?);
            let stored = stored_bytes.load(Relaxed);
            progress.read(stored - mem::replace(&mut losses.stored_bytes, stored), true);

            let (place, rest) = (offset.wrapping_add(at as u64), &self.window[at..]);
            if let Some(start) = MARGIN_BYTES.checked_sub(rest.len()) {
                next[start..MARGIN_BYTES].copy_from_slice(rest);
                self.at = start;
                mem::swap(&mut self.window, &mut next);
            } else {
                self.window.drain(..at);
                self.window.extend_from_slice(&next[MARGIN_BYTES..]);
                self.at = 0;
            }
            (self.read_bytes, self.is_all) = (self.read_bytes + more as u64, more < wanted);
            match stop {
                Stop::TooDeep => return Err(Cause::TooDeep(place)),
                _ if is_all || stop == Stop::Closed => break stop,
                _ if self.window.len() - self.at - more <= LONGEST_VALUE_BYTES => {}
                Stop::Broken => break stop,
                _ => return Err(Cause::TooLong(place)),
            }
        };
        self.finish::<<C::Piece<'_> as Piece<'_>>::Element>(stop, &mut losses)?;
        Ok((self.header, losses))
    }

    fn finish<'a, E: Element<'a>>(&mut self, stop: Stop, losses: &mut Losses) -> Result<(), Cause> {
        let place = self.place(self.at);
        let cut = Some(format!("it is cut short at byte {}", self.read_bytes));
        losses.ending = match (stop, self.form) {
            (Stop::Closed, Form::BareEvents) => None,
            (Stop::Closed, _) => {
                while !self.is_all && self.window.len() - self.at < LONGEST_VALUE_BYTES {
                    self.grow()?;
                }
                match self.header.read(&self.window, self.at + 1) {
                    // Past the limit stands only what dltop has no use for, such as source text.
                    Err(Fault::Short) if !self.is_all => None,
                    Err(Fault::Short) => Some("it is cut short after its events".to_owned()),
                    _ => (self.header.salvage(&self.window[self.at..]).is_some())
                        .then(|| format!("a second trace after byte {place} was not read"))
                        .or_else(|| unread::<E>(&self.window[self.at..], place)),
                }
            }
            (Stop::Cut | Stop::Broken, _) => {
                losses.lose(place, array::count_in::<E>(&self.window[self.at..]));
                if stop == Stop::Cut {
                    cut
                } else {
                    Some(format!("nothing after byte {place} can be read"))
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

    fn place(&self, at: usize) -> u64 {
        self.read_bytes - (self.window.len() - at) as u64
    }

    /// Doubles the window.
    fn grow(&mut self) -> Result<(), Cause> {
        let (length, held) = (self.window.len(), self.window.len() - self.at);
        if held >= LONGEST_VALUE_BYTES {
            return Err(Cause::TooLong(self.place(self.at)));
        }
        let wanted = held.max(FIRST_BYTES).min(LONGEST_VALUE_BYTES - held);
        let more = fill(&mut self.contents, &mut self.window, length, wanted)?;
        (self.read_bytes, self.is_all) = (self.read_bytes + more as u64, more < wanted);
        Ok(())
    }
}

/// Says so if damage closed the array early, and left elements behind it.
fn unread<'a, E: Element<'a>>(rest: &[u8], place: u64) -> Option<String> {
    let is_whole = Header::default().read(rest, 1).is_ok() && rest.trim_ascii_end().ends_with(b"}");
    let has_elements = || memchr::memmem::find(rest, E::MARK.as_bytes()).is_some();
    (!is_whole && has_elements()).then(|| format!("the events after byte {place} were not read"))
}

/// Puts up to `wanted` bytes in `buffer` after its first `kept`, and gives their number.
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

/// Each thread starts at a guess. A piece counts only if the one before ended just there, so the
/// result is that of reading in order.
fn parse<'a, C: Collector>(
    window: &'a [u8],
    mut at: usize,
    is_all: bool,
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
    let scan = |from, limit| array::scan::<C::Piece<'a>>(window, from, limit, is_all);
    let scans: Vec<_> = starts.par_windows(2).map(|pair| scan(pair[0], pair[1])).collect();
    for (pair, guessed) in starts.windows(2).zip(scans) {
        let Scan { piece, stop, at: end, kept, mended, lost } =
            if pair[0] == at { guessed } else { scan(at, pair[1]) };
        collector.take(piece)?;
        (losses.kept, losses.mended, at) = (losses.kept + kept, losses.mended + mended, end);
        lost.into_iter().for_each(|(at, count)| losses.lose(offset.wrapping_add(at as u64), count));
        if stop != Stop::Limit {
            return Ok((stop, at));
        }
    }
    Ok((Stop::Drained, at))
}
