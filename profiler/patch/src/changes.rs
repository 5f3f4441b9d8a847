//! Turns patches into the new texts of files, and those into diffs.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use similar::TextDiff;

use crate::python::{CACHE_MODULE, CACHE_SOURCE};
use crate::{Edit, Patch};

/// What becomes of one file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// Its path, as the program knew it.
    pub path: Arc<str>,
    /// Its text before, unless it is new.
    pub old: Option<Arc<str>>,
    /// Its text after.
    pub new: String,
}

/// Two edits are of the same bytes of this file.
#[derive(Debug)]
pub struct Conflict(Arc<str>);

impl fmt::Display for Conflict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "two changes are of the same code in {}", self.0)
    }
}

impl std::error::Error for Conflict {}

/// The files that some patches and `more` edits change together.
pub fn changes(patches: &[&Patch], more: &[Edit]) -> Result<Vec<Change>, Conflict> {
    let mut by_file = BTreeMap::<_, Vec<&Edit>>::new();
    for edit in patches.iter().flat_map(|patch| &patch.edits).chain(more) {
        let edits = by_file.entry(&edit.file).or_default();
        // Two patches may need one import.
        if !edits.contains(&edit) {
            edits.push(edit);
        }
    }
    let mut changes = Vec::new();
    for (file, mut edits) in by_file {
        edits.sort_by_key(|edit| (edit.range.start, edit.range.end));
        let newline = if file.text.contains("\r\n") { "\r\n" } else { "\n" };
        let (mut new, mut copied) = (String::new(), 0);
        for edit in edits {
            new += file.text.get(copied..edit.range.start).ok_or(Conflict(file.path.clone()))?;
            new += &edit.text.replace("\r\n", "\n").replace('\n', newline);
            copied = edit.range.end;
        }
        new += &file.text[copied..];
        changes.push(Change { path: file.path.clone(), old: Some(file.text.clone()), new });
    }
    let mut caches = BTreeMap::<_, String>::new();
    for (beside, entries) in patches.iter().filter_map(|patch| patch.cache.as_ref()) {
        let path = Path::new(&**beside).with_file_name(format!("{CACHE_MODULE}.py"));
        let text = caches.entry(path).or_insert_with(|| CACHE_SOURCE.to_owned());
        text.extend(entries.iter().map(|entry| format!("\n\n{entry}")));
    }
    let new_file = |(path, new): (std::path::PathBuf, _)| Change {
        path: path.to_string_lossy().into(),
        old: None,
        new,
    };
    changes.extend(caches.into_iter().map(new_file));
    Ok(changes)
}

impl Change {
    /// A unified diff for `patch -p1`, in which the file has this relative path.
    pub fn diff(&self, path: &str) -> String {
        // Without a tab after it, `patch` ends a name at its first space.
        let end = if path.contains(' ') { "\t" } else { "" };
        let old = self.old.as_ref().map_or("/dev/null".to_owned(), |_| format!("a/{path}{end}"));
        let lines = TextDiff::from_lines(self.old.as_deref().unwrap_or_default(), &self.new);
        lines.unified_diff().header(&old, &format!("b/{path}{end}")).to_string()
    }

    /// Each run of old lines that goes, counted from 0, and the text that takes its place.
    pub fn replacements(&self) -> Vec<(Range<usize>, String)> {
        let diff = TextDiff::from_lines(self.old.as_deref().unwrap_or_default(), &self.new);
        let changed = diff.ops().iter().filter(|op| op.tag() != similar::DiffTag::Equal);
        let new_lines: Vec<_> = self.new.split_inclusive('\n').collect();
        let text = |lines: Range<usize>| new_lines.get(lines).unwrap_or_default().concat();
        changed.map(|op| (op.old_range(), text(op.new_range()))).collect()
    }
}
