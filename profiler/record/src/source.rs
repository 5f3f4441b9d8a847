//! Reads the source files that a trace carries.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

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

#[cfg(test)]
mod tests {
    use std::time::Duration;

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
