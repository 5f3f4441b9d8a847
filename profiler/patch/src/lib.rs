//! Writes the change to a program's source that a finding asks for.
//!
//! It runs nothing and reads no file. A [`Patch`] rests on one run's evidence and on the syntax tree, so
//! it is only a proposal until a trial has shown that it keeps the program's results.

mod changes;
mod python;
mod rust;
mod syntax;

use std::ops::Range;
use std::sync::Arc;

use dltop_analysis::{Finding, Place};
use dltop_trace::Owner;

pub use changes::{Change, Conflict, changes};
pub use python::count_steps;

/// Gives the files of a program.
pub trait Sources {
    /// The text of a place's file.
    fn text(&self, place: &Place) -> Option<Arc<str>>;

    /// Whether that file is the user's to edit.
    fn is_editable(&self, place: &Place) -> bool {
        place.owner == Owner::User && !place.is_in_a_cell()
    }
}

/// The files as a trace holds them.
pub struct Recorded;

impl Sources for Recorded {
    fn text(&self, place: &Place) -> Option<Arc<str>> {
        place.source.clone()
    }
}

/// A file, with the text that edits refer to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct File {
    /// Its path, as the program knew it.
    pub path: Arc<str>,
    /// Its text.
    pub text: Arc<str>,
}

/// Replaces some bytes of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    /// The file.
    pub file: File,
    /// The bytes. An empty range inserts.
    pub range: Range<usize>,
    /// What takes their place. Its lines end in `\n`, whatever the file's do.
    pub text: String,
}

/// One way to remove one finding's waste.
#[derive(Clone, Debug, Default)]
pub struct Patch {
    /// What it does, in a few words.
    pub summary: String,
    /// What must hold beyond the run that was seen, a clause each.
    pub assumes: Vec<&'static str>,
    /// The variables that it leaves with other values on purpose.
    pub dropped: Vec<String>,
    /// Those that get their values only after the loop.
    pub deferred: Vec<String>,
    /// The edits to a library that its maintainers could make, in place of this patch.
    pub upstream: Vec<Edit>,
    edits: Vec<Edit>,
    /// The user's file beside which the cache's own file goes, and the lines to add to that.
    cache: Option<(Arc<str>, Vec<String>)>,
}

impl Patch {
    /// Whether it uses the guarded cache.
    pub fn is_a_cache(&self) -> bool {
        self.cache.is_some()
    }
}

/// Why there is no safe patch, as a clause.
pub type Refusal = String;

/// The patches to try for a finding, the plainest first. There is at least one.
pub fn propose(finding: &Finding, sources: &dyn Sources) -> Result<Vec<Patch>, Refusal> {
    if finding.site().place.file.ends_with(".rs") {
        return rust::hoist(finding, sources).map(|patch| vec![patch]);
    }
    python::propose(finding, sources)
}

/// The plainest patch for a finding, from the source in its trace, as changes to files.
pub fn suggest(finding: &Finding) -> Result<(Patch, Vec<Change>), Refusal> {
    let patch = propose(finding, &Recorded)?.swap_remove(0);
    let changes = changes(&[&patch], &[]).map_err(|conflict| conflict.to_string())?;
    Ok((patch, changes))
}
