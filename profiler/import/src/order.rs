//! Sorts events by time in bounded memory. No producer writes them in order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, Write};
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::vec::IntoIter;

use rayon::prelude::*;

use crate::error::Cause;
use crate::event::Event;

/// About 64 MiB of events.
const MAX_BUFFERED_EVENTS: usize = 1 << 20;
const BLOCK_EVENTS: usize = 2048;

/// Events with equal times keep their order.
pub(crate) struct Sorter {
    buffered: Vec<Event>,
    max_buffered: usize,
    count: u64,
    file: Option<File>,
    written_bytes: u64,
    /// For each sorted run in the file, where its blocks lie.
    runs: Vec<Vec<Range<u64>>>,
}

impl Default for Sorter {
    fn default() -> Self {
        Self {
            buffered: Vec::new(),
            max_buffered: MAX_BUFFERED_EVENTS,
            count: 0,
            file: None,
            written_bytes: 0,
            runs: Vec::new(),
        }
    }
}

impl Sorter {
    pub fn push(&mut self, event: Event) -> Result<(), Cause> {
        if self.buffered.len() == self.max_buffered {
            self.spill().map_err(Cause::Sorting)?;
        }
        self.buffered.push(event);
        self.count += 1;
        Ok(())
    }

    pub fn len(&self) -> u64 {
        self.count
    }

    pub fn for_each(
        mut self,
        mut each: impl FnMut(&Event) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.buffered.par_sort_by_key(Event::order);
        let Some(file) = &self.file else { return self.buffered.iter().try_for_each(each) };
        let run = |events, blocks: Vec<_>| Run { events, taken: 0, blocks: blocks.into_iter() };
        let mut runs: Vec<_> =
            self.runs.into_iter().map(|blocks| run(Vec::new(), blocks)).collect();
        runs.push(run(self.buffered, Vec::new()));
        let mut heads = BinaryHeap::new();
        for (index, run) in runs.iter_mut().enumerate() {
            heads.extend(run.waiting(file)?.first().map(|event| Reverse((event.order(), index))));
        }
        while let Some(Reverse((_, index))) = heads.pop() {
            let (run, other) = (&mut runs[index], heads.peek().map(|head| head.0));
            let is_next = |event: &&Event| other.is_none_or(|other| (event.order(), index) < other);
            let mut taken = 0;
            for event in run.waiting(file)?.iter().take_while(is_next) {
                each(event)?;
                taken += 1;
            }
            run.taken += taken;
            heads.extend(run.waiting(file)?.first().map(|event| Reverse((event.order(), index))));
        }
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        self.buffered.par_sort_by_key(Event::order);
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        let blocks = self.buffered.par_chunks(BLOCK_EVENTS).map(postcard::to_stdvec);
        let mut run = Vec::new();
        for block in blocks.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)? {
            file.write_all(&block)?;
            let end = self.written_bytes + block.len() as u64;
            run.push(mem::replace(&mut self.written_bytes, end)..end);
        }
        self.runs.push(run);
        self.buffered.clear();
        Ok(())
    }
}

struct Run {
    /// One block, of which `taken` have been passed on.
    events: Vec<Event>,
    taken: usize,
    blocks: IntoIter<Range<u64>>,
}

impl Run {
    /// Its next events. There are none only at its end.
    fn waiting(&mut self, file: &File) -> Result<&[Event], Cause> {
        if self.taken == self.events.len()
            && let Some(place) = self.blocks.next()
        {
            let mut block = vec![0; (place.end - place.start) as usize];
            let read = file.read_exact_at(&mut block, place.start);
            let events = read.and_then(|()| postcard::from_bytes(&block).map_err(io::Error::other));
            self.events = events.map_err(Cause::Sorting)?;
            self.taken = 0;
        }
        Ok(&self.events[self.taken..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Kind;

    #[test]
    fn sorting_on_disk_gives_the_order_of_a_stable_sort() {
        let event = |name: u32| Event {
            start: i64::from(name.wrapping_mul(2_654_435_761) % 500),
            duration: (name % 3).into(),
            thread: 0,
            name,
            kind: Kind::Node,
        };
        let mut expected: Vec<_> = (0..12_000).map(event).collect();
        let mut sorter = Sorter { max_buffered: 5000, ..Sorter::default() };
        expected.iter().for_each(|&event| sorter.push(event).unwrap());
        assert_eq!(sorter.runs.len(), 2);
        expected.sort_by_key(Event::order);
        let mut names = Vec::new();
        let note = |event: &Event| {
            names.push(event.name);
            Ok(())
        };
        sorter.for_each(note).unwrap();
        assert!(names.into_iter().eq(expected.iter().map(|event| event.name)));
    }
}
