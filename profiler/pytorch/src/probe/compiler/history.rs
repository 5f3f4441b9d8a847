//! Keeps what has been compiled, to tell each viewer that joins later.

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dltop_pytorch_core::{CompilerEvent, Event, Sink};
use dltop_trace::RegionFlags;

use crate::probe::lock::lock;
use crate::probe::process::Probe;

/// Later events are written, and not kept.
const MAX_EVENTS: usize = 1 << 14;

#[derive(Default)]
pub struct History {
    /// It is locked only under the probe's lock, or while nobody watches.
    kept: Mutex<Kept>,
    /// How many viewers had joined when all was last written.
    viewers: AtomicUsize,
}

#[derive(Default)]
struct Kept {
    events: Vec<CompilerEvent>,
    compilations: u32,
}

impl History {
    /// Numbers the compilations among some events, and writes them if somebody watches.
    pub fn add(&self, probe: &Probe, mut events: Vec<CompilerEvent>) {
        self.tell_new_viewers(probe);
        probe.write_between_windows(|_, sink| {
            self.keep(&mut events);
            mem::take(&mut events).into_iter().for_each(|it| sink.push(Event::Compiler(it)));
        });
        self.keep(&mut events);
    }

    pub fn tell_new_viewers(&self, probe: &Probe) {
        let viewers = probe.recorder.viewers_joined();
        if self.viewers.load(Relaxed) != viewers {
            probe.write_between_windows(|_, sink| {
                self.viewers.store(viewers, Relaxed);
                lock(&self.kept)
                    .events
                    .iter()
                    .for_each(|it| sink.push(Event::Compiler(it.clone())));
            });
        }
    }

    fn keep(&self, events: &mut [CompilerEvent]) {
        let kept = &mut *lock(&self.kept);
        for event in events {
            if let CompilerEvent::Compilation(_, compilation) = event {
                compilation.number = kept.compilations;
                kept.compilations = kept.compilations.saturating_add(1);
            }
            if kept.events.len() < MAX_EVENTS {
                let mut copy = event.clone();
                if let CompilerEvent::Compilation(_, compilation) = &mut copy {
                    compilation.flags |= RegionFlags::EARLIER;
                }
                kept.events.push(copy);
            }
        }
    }
}
