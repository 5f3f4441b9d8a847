//! JSON as profilers really write it: one huge array of small objects, some of them broken.
//!
//! No parser on crates.io can go on after an error, or start in the middle of an array. Both are
//! needed here, the second to use every core on one file.

mod array;
mod blanks;
mod cursor;
mod document;
mod header;
mod losses;
mod mending;
pub(crate) mod token;

pub(crate) use array::{Collector, Element, Piece};
pub(crate) use cursor::{Cursor, ParseError};
pub(crate) use document::Document;
pub(crate) use header::{Form, Header};
pub(crate) use losses::Losses;
