//! Keeps a growing trace under a size, by dropping its oldest events.
//!
//! Definitions have chunks of their own, so events can go a chunk at a time: a segment's
//! definitions stay for as long as any of its events do.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use anyhow::Result;
use dltop_analysis::text;
use dltop_trace::format::{self, Chunk, ChunkHeader, ChunkKind, FILE_HEADER, Piece};
use dltop_trace::{Flaw, StreamId};

use super::dropped::Dropped;
use super::parked::ParkedChunks;
use crate::say;
use crate::source::session_chunk;

const CAPPED: &str = "--max-size kept only the newest steps";
const NO_ROOM: &str = "its names and source leave no room for events; try --no-source";

type Segment = (StreamId, u32);

pub struct Cap {
    max_bytes: u64,
    /// The size that sets off a trim: above `max_bytes` only if the definitions leave no room.
    trim_past: u64,
    parked: ParkedChunks,
    notices_given: Vec<Notice>,
}

/// A message that is printed once at most.
#[derive(PartialEq)]
enum Notice {
    Capped,
    Exceeded,
    NoWholeStep,
    Nan,
}

/// What one trim has cost, beyond the oldest events.
struct TrimLoss {
    has_no_whole_step: bool,
    first_nan: Option<u64>,
}

/// The space that one segment takes in a file.
#[derive(Default)]
struct SegmentSize {
    definition_bytes: u64,
    /// The number of its last chunk in the file.
    last: u64,
}

impl Cap {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            max_bytes,
            trim_past: max_bytes,
            parked: ParkedChunks::default(),
            notices_given: Vec::new(),
        }
    }

    /// Appends to `file`, which is at `path`. If that makes it too large, a shorter one replaces it.
    pub fn append(&mut self, chunk: &Chunk, file: &mut File, path: &Path) -> Result<()> {
        self.parked.unpark(&chunk.header).iter().try_for_each(|it| it.write_to(file))?;
        chunk.write_to(file)?;
        if file.stream_position()? <= self.trim_past {
            return Ok(());
        }
        *file = super::TRACE.write(path, |draft| {
            let mut out = BufWriter::new(draft);
            let loss = self.copy_the_newest(path, &mut out)?;
            self.report_loss(&loss, &mut out)?;
            Ok(out.into_inner()?)
        })?;
        let size = file.stream_position()?;
        if size > self.max_bytes && self.is_first(Notice::Exceeded) {
            let size = text::bytes(size as f64);
            say(format_args!("the trace takes {size}, past --max-size: {NO_ROOM}"));
        }
        self.trim_past = match size > self.max_bytes {
            true => size + size / 4,
            false => self.max_bytes,
        };
        Ok(())
    }

    fn copy_the_newest(&mut self, path: &Path, mut out: impl Write) -> Result<TrimLoss> {
        let (segments, first_kept) = self.choose(path)?;
        out.write_all(&FILE_HEADER)?;
        // For each process, the steps that had begun before its first kept chunk, and by its last.
        let (mut dropped, mut steps_kept) = (Dropped::default(), HashMap::<_, (u64, u64)>::new());
        for numbered in chunks(path)? {
            let (number, chunk) = numbered?;
            let ChunkHeader { stream, segment: index, steps_begun, .. } = chunk.header;
            let is_in_use =
                || segments.get(&(stream, index)).is_some_and(|it| it.last >= first_kept);
            if bytes_of_events(&chunk) == 0 {
                if stream == StreamId::SESSION || is_in_use() {
                    chunk.write_to(&mut out)?;
                } else if !segments.contains_key(&(stream, index.wrapping_add(1))) {
                    self.parked.park(chunk);
                }
            } else if number < first_kept {
                steps_kept.insert(stream, (steps_begun, steps_begun));
                dropped.add(chunk);
            } else {
                dropped.placeholder(stream)?.iter().try_for_each(|it| it.write_to(&mut out))?;
                chunk.write_to(&mut out)?;
                steps_kept.entry(stream).or_default().1 = steps_begun;
            }
        }
        for stream in dropped.streams() {
            dropped.placeholder(stream)?.into_iter().for_each(|it| self.parked.park(it));
        }
        self.parked.trim();
        let has_no_whole_step = steps_kept.values().any(|&(_, last)| last > 1)
            && steps_kept.values().all(|&(before, last)| last <= before + 1);
        Ok(TrimLoss { has_no_whole_step, first_nan: dropped.first_nan })
    }

    /// Tells the user and the trace what a trim has cost.
    fn report_loss(&mut self, loss: &TrimLoss, mut out: impl Write) -> Result<()> {
        if loss.has_no_whole_step && self.is_first(Notice::NoWholeStep) {
            say("--max-size has room for one step at most: raise it");
        }
        let mut flaw = |text| -> Result<()> {
            Ok(session_chunk(Flaw { text, lost_events: 0 })?.write_to(&mut out)?)
        };
        if self.is_first(Notice::Capped) {
            flaw(CAPPED.to_owned())?;
        }
        if let Some(step) = loss.first_nan
            && self.is_first(Notice::Nan)
        {
            flaw(format!("a NaN first showed in step {step}, which was dropped with its origin"))?;
        }
        Ok(())
    }

    /// The file's segments, and the number of the first chunk whose events stay.
    fn choose(&self, path: &Path) -> Result<(HashMap<Segment, SegmentSize>, u64)> {
        let (mut segments, mut event_bytes) = (HashMap::<Segment, SegmentSize>::new(), 0);
        for numbered in chunks(path)? {
            let (number, chunk) = numbered?;
            let size = segments.entry(segment(&chunk.header)).or_default();
            size.last = number;
            event_bytes += bytes_of_events(&chunk);
            size.definition_bytes += chunk.size() as u64 - bytes_of_events(&chunk);
        }
        // Keeping three quarters means that each byte is copied about three times. An eighth of the
        // events stays whatever the definitions take, or nothing would be left to read.
        let (wanted, min_event_bytes) =
            (self.max_bytes / 4 * 3, event_bytes.min(self.max_bytes) / 8);
        let mut definition_bytes: u64 = segments.values().map(|it| it.definition_bytes).sum();
        for numbered in chunks(path)? {
            let (number, chunk) = numbered?;
            let left = event_bytes.saturating_sub(bytes_of_events(&chunk));
            if event_bytes + definition_bytes <= wanted || left <= min_event_bytes {
                return Ok((segments, number));
            }
            event_bytes = left;
            let ended = segments.get(&segment(&chunk.header)).filter(|it| it.last == number);
            definition_bytes -= ended.map_or(0, |it| it.definition_bytes);
        }
        Ok((segments, 0))
    }

    fn is_first(&mut self, notice: Notice) -> bool {
        let is_new = !self.notices_given.contains(&notice);
        if is_new {
            self.notices_given.push(notice);
        }
        is_new
    }
}

fn segment(header: &ChunkHeader) -> Segment {
    (header.stream, header.segment)
}

/// The session's own few events never go, so they count as definitions.
fn bytes_of_events(chunk: &Chunk) -> u64 {
    let ChunkHeader { kind, stream, .. } = chunk.header;
    if kind == ChunkKind::Definitions || stream == StreamId::SESSION {
        0
    } else {
        chunk.size() as u64
    }
}

/// The chunks of a trace, numbered.
fn chunks(path: &Path) -> Result<impl Iterator<Item = Result<(u64, Chunk)>>> {
    let mut scanner = format::open(path)?;
    let pieces = std::iter::from_fn(move || scanner.next_piece().transpose());
    Ok(pieces.zip(0..).filter_map(|(piece, number)| match piece {
        Ok(Piece::Chunk(chunk)) => Some(Ok((number, chunk))),
        Ok(Piece::Damage(_)) => None,
        Err(error) => Some(Err(error.into())),
    }))
}

#[cfg(test)]
mod tests {
    use dltop_trace::format::{Batch, Decoder, Item, Packer};
    use dltop_trace::{Gauges, Record, Timestamp};

    use super::*;

    fn gauge(stream: u64, segment: u32, events_before: u64, live_bytes: u64) -> Chunk {
        let (kind, stream, mut batch) = (ChunkKind::Events, StreamId(stream), Batch::default());
        batch.push(Gauges { live_bytes, pool_bytes: 0, cache_bytes: 0, time: Timestamp(0) }.into());
        let header = ChunkHeader { kind, stream, segment, events_before, steps_begun: 0 };
        Packer::default().pack(header, &batch).unwrap()
    }

    #[test]
    fn a_quiet_process_keeps_its_live_memory_in_whichever_segment_it_goes_on() {
        for segment in [0, 1] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("t");
            let (mut cap, mut file) = (Cap::new(8000), File::create(&path).unwrap());
            file.write_all(&FILE_HEADER).unwrap();
            let busy = (0..120).map(|event| gauge(2, 0, event, 1));
            for chunk in
                [gauge(1, 0, 0, 7)].into_iter().chain(busy).chain([gauge(1, segment, 1, 9)])
            {
                cap.append(&chunk, &mut file, &path).unwrap();
            }
            assert!(cap.notices_given.contains(&Notice::Capped));
            let (mut decoder, mut levels) = (Decoder::default(), Vec::new());
            for (_, chunk) in chunks(&path).unwrap().map(Result::unwrap) {
                decoder.decode(&Piece::Chunk(chunk), |item| {
                    if let Item::Record(StreamId(1), Record::Gauges(gauges)) = item {
                        levels.push(gauges.live_bytes);
                    }
                });
            }
            assert_eq!(levels, [7, 9]);
        }
    }
}
