//! The user's files: which may be patched, and how patches are written to them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use dltop_analysis::Place;
use dltop_patch::{Change, Sources};
use dltop_trace::Owner;

use crate::whole_file::{self, Kind};

pub const PATCH: Kind = Kind {
    name: "a patch",
    is_one: |path| whole_file::start_of(path).starts_with(b"--- "),
    is_private: false,
};

/// The current folder. Only files under it are edited.
pub struct Folder {
    root: PathBuf,
    started: SystemTime,
    texts: RefCell<BTreeMap<Arc<str>, Option<Arc<str>>>>,
}

impl Sources for Folder {
    /// A trace's copy has its secrets masked, so the file itself is read, unless it is newer than the run.
    fn text(&self, place: &Place) -> Option<Arc<str>> {
        let read = || {
            let is_older =
                fs::metadata(&*place.file).and_then(|it| it.modified()).ok()? <= self.started;
            fs::read_to_string(&*place.file).ok().filter(|_| is_older).map(Arc::from)
        };
        self.texts.borrow_mut().entry(place.file.clone()).or_insert_with(read).clone()
    }

    fn is_editable(&self, place: &Place) -> bool {
        place.owner == Owner::User && self.real_path(&place.file).starts_with(&self.root)
    }
}

impl Folder {
    pub fn current() -> Result<Self> {
        let root = env::current_dir().context("cannot find the current folder")?;
        Ok(Self { root, started: SystemTime::now(), texts: RefCell::default() })
    }

    /// A path with its links followed. The file itself may be new.
    pub fn real_path(&self, path: &str) -> PathBuf {
        let path = self.root.join(path);
        let in_real_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(in_real_folder).unwrap_or(path)
    }

    /// A file's name in a diff: from this folder, or for a library's from the folder of its packages.
    pub fn name(&self, path: &str) -> String {
        let real = self.real_path(path);
        let own = real.strip_prefix(&self.root).ok().map(|it| it.to_string_lossy().into_owned());
        let of_library = path.rsplit_once("-packages/").map(|(_, within)| within.to_owned());
        of_library.or(own).unwrap_or_else(|| path.to_owned())
    }

    pub fn diff(&self, changes: &[Change]) -> String {
        changes.iter().map(|change| change.diff(&self.name(&change.path))).collect()
    }

    /// Why these changes cannot be made here, if they cannot.
    pub fn obstacle(&self, changes: &[Change]) -> Option<String> {
        let taken =
            changes.iter().find(|it| it.old.is_none() && self.real_path(&it.path).exists())?;
        Some(format!("{} exists already", self.name(&taken.path)))
    }

    /// Edits every file, or none.
    pub fn apply(&self, changes: &[Change]) -> Result<()> {
        let mut drafts = Vec::new();
        for change in changes {
            let (path, name) = (self.real_path(&change.path), self.name(&change.path));
            let now = fs::read(&path).ok();
            ensure!(
                now.as_deref() == change.old.as_deref().map(str::as_bytes),
                "{name} has changed since it was tried, so no file was edited"
            );
            ensure!(!whole_file::is_read_only(&path), "{name} is read-only, so no file was edited");
            let old = change.old.as_deref().map(|text| draft(&path, text)).transpose();
            let both = old.and_then(|old| Ok((draft(&path, &change.new)?, old)));
            drafts.push((
                both.with_context(|| format!("cannot write {name}, so no file was edited"))?,
                path,
            ));
        }
        let mut done = Vec::new();
        for ((new, old), path) in drafts {
            if let Err(error) = new.persist(&path) {
                for (old, path) in done {
                    match old {
                        Some(old) => drop(tempfile::NamedTempFile::persist(old, path)?),
                        None => fs::remove_file(path)?,
                    }
                }
                return Err(error.error)
                    .context(format!("cannot write {}, so no file was edited", path.display()));
            }
            done.push((old, path));
        }
        Ok(())
    }
}

/// A file beside `path`, ready to take its place.
fn draft(path: &Path, text: &str) -> Result<tempfile::NamedTempFile> {
    let usual = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let mut file =
        tempfile::Builder::new().permissions(usual).tempfile_in(whole_file::folder_of(path))?;
    PATCH.inherit_permissions(file.as_file(), path);
    file.write_all(text.as_bytes())?;
    Ok(file)
}
