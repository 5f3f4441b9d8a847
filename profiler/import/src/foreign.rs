//! Recognises files that are not traces.

/// Describes a file that starts with neither JSON nor dltop's magic bytes.
pub(crate) fn recognise(start: &[u8]) -> &'static str {
    let text = start.trim_ascii_start();
    match start {
        [b'P', b'K', 3, 4, ..] => "it is a zip archive; unpack it first",
        _ if start.get(257..262) == Some(b"ustar") => "it is a tar archive; unpack it first",
        [0xfd, b'7', b'z', b'X', b'Z', ..] => "it is compressed with xz; pipe it through `xzcat`",
        [b'B', b'Z', b'h', ..] => "it is compressed with bzip2; pipe it through `bzcat`",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "it is UTF-16 text; save it as UTF-8",
        [0x80, 2..=5, ..] => "it is a Python pickle, as memory snapshots are",
        _ if start.starts_with(b"SQLite format") => "it is an SQLite database, as Nsight exports",
        _ if start.starts_with(b"NVIDIA Tegra Profiler") => "it is a report of Nsight Systems",
        _ if start.starts_with(b"version http") => "it is a Git LFS pointer",
        _ if text.starts_with(b"<") => "it is HTML or XML",
        [0x0a, ..] if str::from_utf8(start).is_err() => {
            "it looks like protobuf, as Perfetto and XLA write; give dltop the JSON form"
        }
        _ => "it does not start as one does",
    }
}
