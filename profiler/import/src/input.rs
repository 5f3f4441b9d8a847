//! One file, recognised by what is in it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use dltop_trace::format::{self, Scanner};

use crate::chrome::EventPiece;
use crate::container::Contents;
use crate::error::Cause;
use crate::json::{Document, Form};
use crate::{Error, flight, foreign};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Native,
    /// The two kinds of JSON, each with its process id if it is PyTorch's.
    Events(Option<u64>),
    Nodes(Option<u64>),
    /// A dump of the flight recorder of collectives.
    Flight,
}

pub(crate) enum Opened {
    /// dltop's own format, with a live count of the bytes read from the file.
    Native(Scanner<Contents>, Arc<AtomicU64>),
    Json(Box<Document>),
    Flight(Contents),
}

pub(crate) struct Input {
    pub path: PathBuf,
    pub format: Format,
    /// A pipe has no size, and cannot be opened twice.
    pub size: Option<u64>,
    /// Only a pipe stays open: a folder may hold more files than can be open at once.
    kept: Option<Opened>,
}

impl Input {
    /// `-` is standard input.
    pub fn at(path: &Path) -> Result<Self, Error> {
        if path.as_os_str() == "-" {
            return Self::of("standard input".as_ref(), Box::new(io::stdin()), None);
        }
        let file = File::open(path).map_err(|error| Error::new(path, error))?;
        let size = file.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
        Self::of(path, Box::new(file), size)
    }

    pub fn of(
        path: &Path,
        file: Box<dyn io::Read + Send>,
        size: Option<u64>,
    ) -> Result<Self, Error> {
        let mut opened = open(path, file)?;
        let format = match &mut opened {
            Opened::Native(..) => Format::Native,
            Opened::Flight(_) => Format::Flight,
            Opened::Json(document) if document.form == Form::Nodes => {
                Format::Nodes(document.header.pid)
            }
            Opened::Json(document) => {
                let first = document.peek::<EventPiece<'_>>();
                Format::Events(first.map_err(|cause| Error::new(path, cause))?.pid)
            }
        };
        Ok(Self { path: path.to_owned(), format, size, kept: size.is_none().then_some(opened) })
    }

    pub fn open(&mut self) -> Result<Opened, Error> {
        let reopen = || File::open(&self.path).map_err(|error| Error::new(&self.path, error));
        self.kept.take().map_or_else(|| open(&self.path, Box::new(reopen()?)), Ok)
    }

    /// The last part of its path.
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

fn open(path: &Path, file: Box<dyn io::Read + Send>) -> Result<Opened, Error> {
    let named = |cause: Cause| Error::new(path, cause);
    let contents = Contents::open(file).map_err(named)?;
    if !contents.start.is_empty() && format::starts_a_trace(&contents.start) {
        let stored_bytes = contents.stored_bytes();
        return Ok(Opened::Native(format::open_stream(path, contents)?, stored_bytes));
    }
    if flight::starts_a_dump(&contents.start) {
        return Ok(Opened::Flight(contents));
    }
    let document =
        Document::open(contents).map_err(|cause| match (cause, foreign::by_name(path)) {
            (Cause::Foreign(_), Some(what)) => named(Cause::Foreign(what)),
            (cause, _) => named(cause),
        })?;
    Ok(Opened::Json(Box::new(document)))
}
