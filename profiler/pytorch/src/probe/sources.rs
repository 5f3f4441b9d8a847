//! The owner, the text and the loops of the files that the program runs. A forked child inherits them.

use std::ffi::c_int;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use dltop_loops::SourceOutline;
use dltop_pytorch_core::SourceFile;
use dltop_record::{read_source, start_of};
use dltop_trace::Owner;
use foldhash::{HashMap, HashSet};

use super::cells::Cell;
use super::lock::{assert_unlocked, lock};

/// File times are coarser than the clock.
const SLACK: Duration = Duration::from_millis(20);
const MAX_IMPORTED: usize = 1 << 16;

/// A file's device, inode and time of modification.
type Version = (u64, u64, i64, i64);

#[derive(Default)]
pub struct Cache {
    /// The files that were written after the start, and imported after that.
    imported: HashSet<Version>,
    /// Whether each folder of a library has a file that imports torch.
    folders: HashMap<PathBuf, bool>,
    /// By their texts, since parsing is slow.
    outlines: HashMap<Arc<str>, Arc<SourceOutline>>,
}

pub struct Sources {
    torch_folder: String,
    /// The folders of the standard library and of the probe.
    framework_folders: Vec<String>,
    /// A file that is newer may differ from the code that runs.
    started: SystemTime,
    cache: Mutex<Cache>,
}

impl Sources {
    /// `started` is when Python started, in seconds since 1970, if the probe was there to see it.
    pub fn new(torch_folder: String, framework_folders: Vec<String>, started: Option<f64>) -> Self {
        let started = match started.and_then(|it| Duration::try_from_secs_f64(it).ok()) {
            Some(since_1970) => SystemTime::UNIX_EPOCH + since_1970,
            None => start_of("self").unwrap_or_else(SystemTime::now),
        };
        let started = started + SLACK;
        Self { torch_folder, framework_folders, started, cache: Mutex::default() }
    }

    pub fn owner(&self, path: &str) -> Owner {
        let is_in = |folder: &String| Path::new(path).starts_with(folder);
        let is_generated = path.starts_with("<frozen ")
            || path.starts_with("<eval_with_key>")
            || dltop_pytorch_core::compiler::is_inductors(path);
        if is_generated || is_in(&self.torch_folder) {
            Owner::Framework
        } else if path.contains("/site-packages/") || path.contains("/dist-packages/") {
            Owner::Library
        } else if self.framework_folders.iter().any(is_in) {
            Owner::Framework
        } else {
            Owner::User
        }
    }

    /// Notes a file that an import has opened, whose present text is what will run.
    pub fn note_import(&self, descriptor: c_int) {
        if let Ok(file) = fs::metadata(format!("/proc/self/fd/{descriptor}"))
            && file.modified().is_ok_and(|time| time > self.started)
        {
            let imported = &mut self.lock().imported;
            if imported.len() < MAX_IMPORTED {
                imported.insert(version(&file));
            }
        }
    }

    /// Reads and parses a file, so no lock may be held. The framework's are read only for `finds_steps`.
    pub fn load(&self, path: &str, finds_steps: bool) -> SourceFile {
        let file = self.load_text(path, None);
        let is_unread = file.owner == Owner::Framework && file.text.is_none();
        let text = if is_unread && finds_steps { self.text(path) } else { file.text.clone() };
        SourceFile {
            outline: text.map(|text| self.outline(path, &text)).unwrap_or_default(),
            ..file
        }
    }

    /// Parses a notebook's cell, so no lock may be held.
    pub fn load_cell(&self, cell: &Cell) -> SourceFile {
        let file = self.load_text(&cell.name, Some(cell));
        let outline = file.text.as_ref().map(|text| self.outline(&cell.name, text));
        SourceFile { outline: outline.unwrap_or_default(), ..file }
    }

    /// A file or a cell with the text that the trace is to carry, and without its loops.
    pub fn load_text(&self, path: &str, cell: Option<&Cell>) -> SourceFile {
        assert_unlocked();
        if let Some(Cell { name, text, .. }) = cell {
            return SourceFile {
                name: name.clone(),
                path_in_torch: String::new(),
                owner: if text.is_some() { Owner::User } else { Owner::Framework },
                text: text.clone(),
                outline: Arc::default(),
            };
        }
        let is_indirect = path.contains("/../") || path.contains("/./");
        let direct = if is_indirect { fs::canonicalize(path).ok() } else { None };
        let direct = direct.as_deref().unwrap_or(path.as_ref());
        let owner = match self.owner(path) {
            Owner::Library if !self.uses_torch(path.as_ref()) => Owner::Framework,
            owner => owner,
        };
        // Torch's containers loop over layers, which must not be taken for a loop of the user's.
        let is_container =
            path.ends_with("/modules/container.py") || path.ends_with("/modules/transformer.py");
        SourceFile {
            name: direct.to_string_lossy().into_owned(),
            path_in_torch: path.strip_prefix(&self.torch_folder).unwrap_or_default().to_owned(),
            owner,
            text: if owner != Owner::Framework || is_container { self.text(path) } else { None },
            outline: Arc::default(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Cache> {
        lock(&self.cache)
    }

    /// Whether a library's file, or one beside it, imports torch. If none does, the library only
    /// carries the program, as IPython, pytest or a web server does, and its loops are no model's.
    fn uses_torch(&self, file: &Path) -> bool {
        let imports_torch = |file: &Path| {
            let text = fs::read_to_string(file).unwrap_or_default();
            let mut lines = text.lines().map(str::trim_start);
            lines.any(|line| line.starts_with("import torch") || line.starts_with("from torch"))
        };
        let Some(folder) = file.parent().filter(|it| !it.to_string_lossy().ends_with("-packages"))
        else {
            return imports_torch(file);
        };
        if let Some(&known) = self.lock().folders.get(folder) {
            return known;
        }
        // A zip file, or a package without its sources, may hold anything.
        let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut sources = files.filter(|it| it.extension().is_some_and(|it| it == "py"));
        let uses_torch =
            !file.is_file() || imports_torch(file) || sources.any(|it| imports_torch(&it));
        self.lock().folders.insert(folder.to_owned(), uses_torch);
        uses_torch
    }

    /// The text of a file, unless it cannot be read or has changed since Python read it.
    fn text(&self, path: &str) -> Option<Arc<str>> {
        let file = fs::metadata(path).ok()?;
        let is_as_imported = self.lock().imported.contains(&version(&file));
        read_source(path.as_ref(), (!is_as_imported).then_some(self.started))
    }

    fn outline(&self, path: &str, text: &Arc<str>) -> Arc<SourceOutline> {
        if let Some(known) = self.lock().outlines.get(text) {
            return known.clone();
        }
        let outline = Arc::new(SourceOutline::parse(path, text));
        self.lock().outlines.insert(text.clone(), outline.clone());
        outline
    }
}

fn version(file: &Metadata) -> Version {
    (file.dev(), file.ino(), file.mtime(), file.mtime_nsec())
}
