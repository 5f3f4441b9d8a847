//! The events that come inside a top-level op. They wait for its end, to take the lock once for all.

use dltop_pytorch_core::{Event, Name, Sink};
use dltop_trace::{Alloc, Free, InnerOp};

use crate::probe::encoder::Encoder;

/// An op that holds more events than this has them written early.
const MAX_DEFERRED: usize = 4096;

/// The frequent kinds need far less room than an [`Event`].
enum Entry {
    InnerOp(Name, InnerOp),
    Alloc(Alloc),
    Free(Free),
    Other(Box<Event<'static>>),
}

#[derive(Default)]
pub struct Deferred(Vec<Entry>);

impl Deferred {
    #[inline(always)]
    pub fn push(&mut self, event: Event<'static>) {
        self.0.push(match event {
            Event::InnerOp(name, op) => Entry::InnerOp(name, op),
            Event::Alloc(alloc) => Entry::Alloc(alloc),
            Event::Free(free) => Entry::Free(free),
            event => Entry::Other(Box::new(event)),
        });
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_DEFERRED
    }

    pub fn write(&mut self, sink: &mut Encoder<'_>) {
        for entry in self.0.drain(..) {
            match entry {
                Entry::InnerOp(name, op) => sink.push(Event::InnerOp(name, op)),
                Entry::Alloc(alloc) => sink.push(Event::Alloc(alloc)),
                Entry::Free(free) => sink.push(Event::Free(free)),
                Entry::Other(event) => sink.push_any(*event),
            }
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
