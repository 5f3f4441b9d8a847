//! Notices that an outer loop has gone round when no op ran between two entries into an inner one.
//!
//! Call stacks cannot show that: they look as if the inner loop had only gone on.

use std::sync::Arc;

use dltop_record::{Writer, thread_id};
use dltop_trace::LoopEntry;

use crate::levels::{Level, own_levels};
use crate::stacks::Node;

struct Running {
    level: Level,
    progress: Option<i64>,
}

/// The loops outside the framework that a thread is in, outermost first.
#[derive(Default)]
pub struct Passes {
    running: Vec<Running>,
    /// The outermost that has begun another pass since the last look.
    pub advanced: Option<Level>,
}

impl Passes {
    /// Follows a thread to `nodes`. `progress` reads a loop's iterator, which takes a system call,
    /// so that is done only where the loops have changed or the thread has not `moved_on`.
    pub fn follow(
        &mut self,
        writer: &mut Writer,
        nodes: &[Arc<Node>],
        moved_on: bool,
        progress: impl Fn(Level) -> Option<i64>,
    ) {
        self.advanced = None;
        let loops = || own_levels(nodes);
        let kept =
            self.running.iter().zip(loops()).take_while(|(old, new)| old.level == *new).count();
        self.running.truncate(kept);
        let unread = self.running.iter().any(|each| each.progress == Some(UNREAD));
        if moved_on && !unread && loops().count() == kept {
            return;
        }

        let mut advanced = None;
        for (position, level) in loops().enumerate() {
            let now = progress(level);
            let Some(old) = self.running.get_mut(position) else {
                self.running.push(Running { level, progress: now });
                continue;
            };
            advanced = advanced.or(match (std::mem::replace(&mut old.progress, now), now) {
                (Some(UNREAD), _) | (_, Some(UNREAD)) => None,
                (Some(before), Some(now)) if now > before => Some(position),
                // It has started again, so the loop around it has gone round.
                (Some(before), Some(now)) if now < before => position.checked_sub(1),
                _ => None,
            });
        }
        let Some(position) = advanced else { return };
        self.advanced = Some(self.running[position].level);
        if let Some(Running { level: inner, .. }) = self.running[..kept].get(position + 1) {
            let (stack, line) = (nodes[inner.depth].stack, inner.found.line);
            writer.emit(LoopEntry { thread: thread_id(), stack, line });
        }
    }
}

/// The progress of a loop whose frame stands in its header, between two passes.
pub const UNREAD: i64 = i64::MIN;
