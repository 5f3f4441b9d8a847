//! Why a file was refused, and the limits that cause a refusal.

use std::io;
use std::path::{Path, PathBuf};

use dltop_trace::format::OpenError;

/// Real events nest five deep.
pub(crate) const MAX_DEPTH: u32 = 128;
/// The maximum size of one string, event or header. The largest real ones hold a program's source.
pub(crate) const MAX_VALUE_BYTES: usize = 64 << 20;
/// Real traces unpack to between 5 and 50 times their size.
pub(crate) const MAX_EXPANSION: u64 = 500;
/// Any file may unpack to this much.
pub(crate) const ALWAYS_ALLOWED_BYTES: u64 = 256 << 20;

/// A file that cannot be read as a trace. The message names the file and the cause.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Kind);

#[derive(Debug, thiserror::Error)]
enum Kind {
    #[error(transparent)]
    Native(OpenError),
    #[error("{}: {}", .0.display(), .1)]
    Other(PathBuf, Cause),
}

impl Error {
    pub(crate) fn new(path: &Path, cause: impl Into<Cause>) -> Self {
        Self(Kind::Other(path.to_owned(), cause.into()))
    }

    pub(crate) fn cause(&self) -> Option<&Cause> {
        match &self.0 {
            Kind::Native(_) => None,
            Kind::Other(_, cause) => Some(cause),
        }
    }
}

impl From<OpenError> for Error {
    fn from(error: OpenError) -> Self {
        Self(Kind::Native(error))
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("no such file")]
    Missing,
    #[error("the file is empty")]
    Empty,
    #[error("the folder holds no trace")]
    EmptyFolder,
    #[error("the flight recorder's dump cannot be read: {0}")]
    Dump(String),
    #[error("not a dltop trace, nor another that dltop reads: {0}")]
    Foreign(&'static str),
    #[error("the file is cut short or damaged before its first event")]
    CutInHeader,
    #[error("its JSON nests deeper than the limit of {MAX_DEPTH} levels, at byte {0}")]
    TooDeep(u64),
    #[error("its JSON nests deeper than the limit of {MAX_DEPTH} levels, before its first event")]
    TooDeepInHeader,
    #[error("the string or value at byte {0} is longer than the limit of {limit} MiB", limit = MAX_VALUE_BYTES >> 20)]
    TooLong(u64),
    #[error(
        "it unpacks to more than the limit of {MAX_EXPANSION} times its size; if it is a real \
         trace, unpack it first"
    )]
    Expands,
    #[error("cannot sort its events in a temporary file (TMPDIR names the folder): {0}")]
    Sorting(io::Error),
    #[error("reading was stopped")]
    Cancelled,
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(cause) => cause,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::Missing,
            Err(error) => Self::Io(error),
        }
    }
}
