//! Why a trace file could not be opened.

use std::io;
use std::path::{Path, PathBuf};

use super::FORMAT_VERSION;

/// A file that cannot be read as a trace. The message names the file and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct OpenError {
    path: PathBuf,
    cause: Cause,
}

impl OpenError {
    pub(super) fn new(path: &Path, cause: impl Into<Cause>) -> Self {
        Self { path: path.to_owned(), cause: cause.into() }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("no such file")]
    Missing,
    #[error("the file is empty")]
    Empty,
    #[error("not a dltop trace: {0}")]
    Foreign(&'static str),
    #[error("the file is cut short, inside its header")]
    CutInHeader,
    #[error(
        "written in a newer trace format (version {0}); this dltop reads up to version \
         {FORMAT_VERSION}, so upgrade it"
    )]
    Newer(u32),
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::NotFound { Self::Missing } else { Self::Io(error) }
    }
}
