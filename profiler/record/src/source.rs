//! Reads the source files that a trace carries.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// Larger files are generated code, and would crowd a chunk.
const MAX_SOURCE_BYTES: u64 = 2 << 20;

/// The text of a source file, with plain line ends and no byte-order mark.
///
/// `None` when it cannot be read, or was edited after `loaded`: its lines would then be wrong.
pub fn read_source(path: &Path, loaded: Option<SystemTime>) -> Option<Arc<str>> {
    // Asking first keeps a pipe or a terminal, such as /dev/stdin, from being read.
    let metadata = fs::metadata(path).ok()?;
    let edited = loaded.zip(metadata.modified().ok()).is_some_and(|(loaded, modified)| {
        // A time in the future comes from another machine's clock, not from an edit.
        loaded < modified && modified <= SystemTime::now()
    });
    if !metadata.is_file() || metadata.len() > MAX_SOURCE_BYTES || edited {
        return None;
    }
    let bytes = fs::read(path).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").into())
}

/// When a process started, to within a hundredth of a second. Its files may have been edited since.
///
/// `process` is its name in `/proc`. In a PID namespace only `self` is sure to be the caller's.
pub fn start_of(process: impl Display) -> Option<SystemTime> {
    let status = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    // The 22nd field, in hundredths of a second since the boot. The second is a name of any form.
    let started: f64 = status.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    let now: f64 = uptime.split_whitespace().next()?.parse().ok()?;
    SystemTime::now().checked_sub(Duration::try_from_secs_f64(now - (started + 1.0) / 100.0).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_as_a_clean_one_and_an_edited_one_is_left_out() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, b"\xef\xbb\xbfa = 1\r\nb = 2\r\n").unwrap();
        assert_eq!(read_source(file.path(), None).as_deref(), Some("a = 1\nb = 2\n"));

        let an_hour_ago = SystemTime::now() - Duration::from_secs(3600);
        assert_eq!(read_source(file.path(), Some(an_hour_ago)), None);
    }
}
