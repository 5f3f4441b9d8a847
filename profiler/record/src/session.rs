//! A recording in progress, and who it is for.

use std::path::Path;

use dltop_trace::format::Packer;
use dltop_trace::spool::{self, Spool};

use crate::spooler::Spooler;
use crate::stream::Sealed;

/// A dltop that watches. Each has a spool of its own, so each can delete what it has read.
pub(crate) struct Watcher {
    pub spooler: Spooler,
    /// Whether it wants every step, and not sampled windows.
    pub wants_all: bool,
    /// Present when we made the spool for a viewer; otherwise the dltop that started us holds it.
    pub own_spool: Option<Spool>,
}

#[derive(Default)]
pub(crate) struct Session {
    packer: Packer,
    pub watchers: Vec<Watcher>,
}

impl Session {
    /// Writes to every spool. The error is a clause for the user.
    pub fn write(&mut self, pending: &[Sealed], is_last: bool) -> Result<(), String> {
        let cannot = |spooler: &Spooler, error| {
            format!("cannot write to {}: {error}", spooler.folder().display())
        };
        for sealed in pending {
            let packed = self.packer.pack(sealed.header, &sealed.batch);
            let chunk = packed.map_err(|error| format!("cannot compress events: {error}"))?;
            for Watcher { spooler, .. } in &mut self.watchers {
                spooler.write(&chunk).map_err(|error| cannot(spooler, error))?;
            }
        }
        if is_last {
            for Watcher { spooler, .. } in &mut self.watchers {
                spooler.end().map_err(|error| cannot(spooler, error))?;
            }
        }
        Ok(())
    }

    /// Forgets the viewer whose spool is in `folder`.
    pub fn remove_viewer(&mut self, folder: &Path) {
        self.watchers.retain(|watcher| watcher.spooler.folder() != folder);
    }

    /// Forgets the dltop that started us, if it has gone.
    pub fn remove_absent_launcher(&mut self) {
        let is_absent = |watcher: &mut Watcher| {
            watcher.own_spool.is_none() && !spool::is_held(watcher.spooler.folder())
        };
        for watcher in self.watchers.extract_if(.., is_absent) {
            watcher.spooler.discard();
        }
    }
}
