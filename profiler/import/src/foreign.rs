//! Recognises files that are not traces.

use std::path::Path;

use memchr::memmem;

const XPLANE: &str =
    "it is an XPlane file, as XLA's profiler writes; give dltop the `.trace.json.gz` beside it";

/// Describes a file by its name, for the kinds that have no magic bytes.
pub(crate) fn by_name(path: &Path) -> Option<&'static str> {
    let kinds = [
        (".xplane.pb", XPLANE),
        (".pftrace", "it is one of Perfetto's own traces; give dltop the JSON form"),
        (".perfetto-trace", "it is one of Perfetto's own traces; give dltop the JSON form"),
        (".tfevents.", "it is one of TensorBoard's event files"),
        (".ncu-rep", "it is a report of Nsight Compute"),
    ];
    let name = path.file_name()?.to_string_lossy();
    kinds.into_iter().find(|(part, _)| name.contains(part)).map(|(_, what)| what)
}

/// Describes a file that starts with neither JSON nor dltop's magic bytes.
pub(crate) fn recognise(start: &[u8]) -> &'static str {
    let text = start.trim_ascii_start();
    let head = &start[..start.len().min(32)];
    let names_a_plane =
        [&b"/host:"[..], b"/device:"].iter().any(|it| memmem::find(head, it).is_some());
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
        [0x0a, ..] if names_a_plane => XPLANE,
        [0x0a, ..] if str::from_utf8(start).is_err() => {
            "it looks like protobuf, as Perfetto and XLA write; give dltop the JSON form"
        }
        _ => "it does not start as one does",
    }
}
