//! The text and the loops of the files that the program runs. A forked child inherits them.

use std::ffi::c_int;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use dltop_loops::Outline;
use dltop_record::read_source;
use foldhash::{HashMap, HashSet};

use crate::probe;

/// File times are coarser than the clock.
const SLACK: Duration = Duration::from_millis(20);
const MAX_IMPORTED: usize = 1 << 16;

/// A file's device, inode and time of modification.
type Version = (u64, u64, i64, i64);

/// The files that were written after the start, and imported after that.
#[derive(Default)]
pub struct Imported(HashSet<Version>);

pub struct Sources {
    /// A file that is newer may differ from the code that runs.
    started: SystemTime,
    imported: Mutex<Imported>,
    /// By their texts, since parsing is slow. It is locked only while the recorder's writer is.
    outlines: Mutex<HashMap<Arc<str>, Arc<Outline>>>,
}

impl Sources {
    /// `started` is when Python started, in seconds since 1970, if the probe was there to see it.
    pub fn new(started: Option<f64>) -> Self {
        let started = match started.and_then(|it| Duration::try_from_secs_f64(it).ok()) {
            Some(since_1970) => SystemTime::UNIX_EPOCH + since_1970,
            None => SystemTime::now() - age_of_process().unwrap_or_default(),
        };
        Self { started: started + SLACK, imported: Mutex::default(), outlines: Mutex::default() }
    }

    /// Notes a file that an import has opened, whose present text is what will run.
    pub fn note_import(&self, descriptor: c_int) {
        let is_new = |file: &Metadata| file.modified().is_ok_and(|time| time > self.started);
        if let Some(file) = fs::metadata(format!("/proc/self/fd/{descriptor}")).ok().filter(is_new)
        {
            let Imported(imported) = &mut *self.lock();
            if imported.len() < MAX_IMPORTED {
                imported.insert(version(&file));
            }
        }
    }

    /// The text of a file, unless it cannot be read or has changed since Python read it.
    pub fn text(&self, path: &str) -> Option<Arc<str>> {
        let file = fs::metadata(path).ok()?;
        let is_as_imported = self.lock().0.contains(&version(&file));
        read_source(path.as_ref(), (!is_as_imported).then_some(self.started))
    }

    pub fn outline(&self, path: &str, text: &Arc<str>) -> Arc<Outline> {
        let parse = || Arc::new(Outline::parse(path, text));
        probe::lock(&self.outlines).entry(text.clone()).or_insert_with(parse).clone()
    }

    pub fn lock(&self) -> MutexGuard<'_, Imported> {
        probe::lock(&self.imported)
    }
}

fn version(file: &Metadata) -> Version {
    (file.dev(), file.ino(), file.mtime(), file.mtime_nsec())
}

fn age_of_process() -> Option<Duration> {
    let status = fs::read_to_string("/proc/self/stat").ok()?;
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    // The 22nd field, in hundredths of a second since the boot. The second is a name of any form.
    let started: f64 = status.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    let now: f64 = uptime.split_whitespace().next()?.parse().ok()?;
    Duration::try_from_secs_f64(now - started / 100.0).ok()
}
