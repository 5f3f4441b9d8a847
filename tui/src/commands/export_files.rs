//! Where an export is written, and what it may take the place of.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use dltop_export::Export;
use dltop_import::Plan;

use crate::cli::{self, ExportFormat};
use crate::whole_file::{self, Kind, folder_of, start_of};

pub const CHROME: Kind = Kind {
    name: "a Chrome export of dltop's",
    is_one: |path| start_of(path).starts_with(Export::CHROME_START.as_bytes()),
    is_private: true,
};

pub const DOT: Kind = Kind {
    name: "a graph of dltop's",
    is_one: |path| start_of(path).starts_with(b"digraph step {"),
    is_private: true,
};

pub const FOLDED: Kind =
    Kind { name: "a file of folded stacks", is_one: holds_folded_stacks, is_private: true };

/// Whatever can be wrong with the output shows before the input is read.
pub fn may_replace(cli::Export { output, format, input, .. }: &cli::Export) -> Result<()> {
    let kind = match format {
        ExportFormat::Parquet => return may_replace_tables(output),
        _ if is_standard_output(output) => return Ok(()),
        ExportFormat::Chrome => CHROME,
        ExportFormat::Dot => DOT,
        ExportFormat::Folded | ExportFormat::FoldedHost => FOLDED,
    };
    whole_file::require_folder_of(output)?;
    let is_input = |path: &PathBuf| path.canonicalize().ok() == output.canonicalize().ok();
    let is_a_trace = output.is_file()
        && (input.files.iter().any(is_input)
            || Plan::new(std::slice::from_ref(output)).is_ok() && !(CHROME.is_one)(output));
    ensure!(!is_a_trace, "{} is a trace, so it was left as it is", output.display());
    kind.may_replace(output)
}

/// Writes a file whole or not at all. `-` is standard output.
pub fn to_file(
    path: &Path,
    kind: &Kind,
    fill: impl FnOnce(Box<dyn Write>) -> Result<()>,
) -> Result<()> {
    if is_standard_output(path) {
        return fill(Box::new(io::stdout().lock()));
    }
    kind.write(path, |file| fill(Box::new(file)))
}

/// Has `fill` write tables, which then take the place of those in the folder `path`.
pub fn to_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    may_replace_tables(path)?;
    let parent = if path.is_dir() { path } else { folder_of(path) };
    make_private_folders(parent)?;
    let draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
    fill(draft.path())?;
    for inner in tree(draft.path()) {
        let mode = if inner.is_dir() { 0o700 } else { 0o600 };
        // Not every file system has permissions.
        let _ = fs::set_permissions(inner, Permissions::from_mode(mode));
    }
    make_private_folders(path)?;
    for table in Export::TABLES {
        let (new, old) = (draft.path().join(table), path.join(table));
        if old.exists() {
            fs::remove_dir_all(&old)?;
        }
        if new.exists() {
            fs::rename(new, old)?;
        }
    }
    Ok(())
}

fn make_private_folders(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn is_standard_output(path: &Path) -> bool {
    ["-", "/dev/stdout", "/dev/fd/1"].iter().any(|name| path == *name)
}

fn may_replace_tables(folder: &Path) -> Result<()> {
    ensure!(!is_standard_output(folder), "Parquet tables need a folder, not standard output");
    let (name, inside) = (folder.display(), tree(folder));
    let is_part_of_a_table = |path: &PathBuf| {
        let is_parquet = || {
            path.extension().is_some_and(|it| it == "parquet")
                && start_of(path).starts_with(b"PAR1")
        };
        Export::TABLES.iter().any(|table| path.starts_with(folder.join(table)))
            && !path.is_symlink()
            && (path.is_dir() || is_parquet())
    };
    ensure!(
        !folder.exists() || folder.is_dir() && inside.iter().all(is_part_of_a_table),
        "{name} holds more than an earlier export, so it was left as it is"
    );
    let mut above = folder.ancestors().skip(1);
    if let Some(file) = above.find(|it| it.exists()).filter(|it| !it.is_dir()) {
        bail!("cannot write {name}: {} is not a folder", file.display());
    }
    let is_read_only = whole_file::is_read_only(folder)
        || inside.iter().any(|path| whole_file::is_read_only(path));
    ensure!(!is_read_only, "{name} is read-only, or holds a file that is, so it was left as it is");
    Ok(())
}

/// What a folder holds, and all that is inside those of its folders that are named as tables.
fn tree(folder: &Path) -> Vec<PathBuf> {
    let children =
        |path: &Path| path.read_dir().into_iter().flatten().flatten().map(|it| it.path());
    let mut paths: Vec<_> = children(folder).collect();
    let mut next = 0;
    while let Some(path) = paths.get(next).cloned() {
        let is_a_table = Export::TABLES.iter().any(|table| path.starts_with(folder.join(table)));
        if is_a_table && !path.is_symlink() {
            paths.extend(children(&path));
        }
        next += 1;
    }
    paths
}

/// Each line is frames, parted by `;`, and then a space and a count.
fn holds_folded_stacks(path: &Path) -> bool {
    let start = start_of(path);
    let is_a_stack = |line: &str| {
        let (frames, count) = line.rsplit_once(' ').unwrap_or_default();
        frames.contains(';') && count.parse::<u64>().is_ok()
    };
    let text = String::from_utf8_lossy(&start);
    text.rsplit_once('\n').is_some_and(|(whole_lines, _)| whole_lines.lines().all(is_a_stack))
}
