//! Saved traces.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dltop_trace::format::{self, Piece, Scanner};

use super::Source;

pub struct Files {
    waiting: VecDeque<(PathBuf, Option<Scanner<File>>)>,
}

impl Files {
    /// Checks every file before any is read, so that a mistake shows at once.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut waiting = VecDeque::new();
        for path in paths {
            for file in if path.is_dir() { traces_in(path)? } else { vec![path.clone()] } {
                let scanner = format::open(&file)?;
                // A pipe cannot be opened twice; a folder may hold more files than can be open.
                let kept = (!file.is_file()).then_some(scanner);
                waiting.push_back((file, kept));
            }
        }
        Ok(Self { waiting })
    }
}

impl Source for Files {
    fn poll(&mut self) -> Result<Option<Vec<Piece>>> {
        while let Some((path, scanner)) = self.waiting.front_mut() {
            let scanner = match scanner {
                Some(scanner) => scanner,
                None => scanner.insert(format::open(path)?),
            };
            let piece = scanner.next_piece().with_context(|| path.display().to_string())?;
            if let Some(piece) = piece {
                return Ok(Some(vec![piece]));
            }
            let leftover = scanner.leftover_bytes();
            self.waiting.pop_front();
            if leftover > 0 {
                return Ok(Some(vec![Piece::Damage(leftover)]));
            }
        }
        Ok(None)
    }

    fn leave(&mut self) {
        self.waiting.clear();
    }
}

fn traces_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| folder.display().to_string())?;
    // Hidden files are not traces, whatever they are called: macOS leaves `._run.dltrace` about.
    let is_trace = |path: &PathBuf| {
        let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        path.extension().is_some_and(|extension| extension == "dltrace")
            && !hidden
            && path.is_file()
    };
    let mut traces: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_trace).collect();
    ensure!(!traces.is_empty(), "{}: the folder holds no .dltrace file", folder.display());
    traces.sort();
    Ok(traces)
}
