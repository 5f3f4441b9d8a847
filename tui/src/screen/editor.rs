//! Opens a finding's line in the user's editor.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use dltop_analysis::Place;

pub fn open(place: &Place) -> Result<()> {
    ensure!(!place.is_in_a_cell(), "{} is a notebook's cell, and has no file", place.file);
    // An absolute path cannot be mistaken for an option, whatever name the trace holds.
    let file = std::path::absolute(Path::new(&*place.file))?;
    ensure!(file.is_file(), "{} is not on this machine", place.file);
    let named = ["VISUAL", "EDITOR"].into_iter().filter_map(|name| env::var(name).ok());
    let editor = named.into_iter().find(|editor| !editor.trim().is_empty()).unwrap_or("vi".into());
    let mut words = editor.split_whitespace();
    let program = words.next().unwrap_or_default();
    let mut command = Command::new(program);
    command.args(words);
    if ["code", "codium", "cursor"].contains(&program.rsplit('/').next().unwrap_or_default()) {
        command.arg("--goto").arg(format!("{}:{}", file.display(), place.line));
    } else {
        command.arg(format!("+{}", place.line)).arg(file);
    }
    command.status().with_context(|| format!("cannot run {program}; set EDITOR"))?;
    Ok(())
}
