//! What must be known of a whole trace before any of it is written.

use std::collections::BTreeSet;
use std::sync::Arc;

use dltop_analysis::resolve::{Context, Event};
use dltop_trace::{Capabilities, StreamId};
use foldhash::HashMap;

use crate::steps::FinalSteps;

/// The folders that stand before a user's name in a path.
const HOMES: [&str; 6] =
    ["/home/", "/Users/", "/users/", "/scratch/", "\\Users\\", "/torchinductor_"];
const MAX_NAMES: usize = 1024;

/// When a trace began, which of its steps count, and the names of its machines and users.
#[derive(Default)]
pub struct Survey {
    pub(crate) started_unix_ns: Option<u64>,
    pub(crate) steps: HashMap<StreamId, FinalSteps>,
    private: BTreeSet<String>,
    keeps_names: bool,
}

impl Survey {
    /// Takes in the next event of the trace.
    pub fn note(&mut self, stream: StreamId, event: &Event, context: &Context) {
        self.steps.entry(stream).or_default().note(event, context);
        let started = context.process.started_unix_ns;
        let capabilities = context.process.capabilities;
        // A process whose description is lost has no capabilities, and no start.
        if !capabilities.is_empty() && !capabilities.contains(Capabilities::UNTIMED) {
            self.started_unix_ns = Some(self.started_unix_ns.unwrap_or(started).min(started));
        }
        match event {
            Event::Author(author) => {
                author.host.iter().chain(&author.user).for_each(|name| self.hide(name));
            }
            Event::Name(name) => {
                let homes = HOMES.iter().filter_map(|home| name.text.split_once(home));
                homes.for_each(|(_, rest)| {
                    self.hide(rest.split(['/', '\\']).next().unwrap_or_default());
                });
            }
            _ => {}
        }
    }

    /// Adds a name that the export must not reveal, such as that of the user who exports it.
    pub fn hide(&mut self, name: &str) {
        if !name.is_empty() && self.private.len() < MAX_NAMES {
            self.private.insert(name.to_owned());
        }
    }

    /// Keeps every name, the private ones too.
    pub fn keep_names(&mut self) {
        self.keeps_names = true;
    }

    /// `text` with `_` for each private name that is a folder in a path, or part of an address. A
    /// machine that is called `linear` must not rename an op.
    pub(crate) fn clean(&self, text: &str) -> Arc<str> {
        if self.keeps_names || !text.contains(['/', '\\', '@']) {
            return text.into();
        }
        let mut clean = String::with_capacity(text.len());
        for part in text.split_inclusive(['/', '\\', '@', ':', ' ']) {
            let word = part.trim_end_matches(['/', '\\', '@', ':', ' ']);
            let (prefix, name) =
                word.split_at(if word.starts_with("torchinductor_") { 14 } else { 0 });
            let name = if self.private.contains(name) { "_" } else { name };
            clean.extend([prefix, name, &part[word.len()..]]);
        }
        clean.into()
    }
}
