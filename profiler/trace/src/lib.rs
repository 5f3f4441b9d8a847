//! dltop's event model, value identity, trace format and control messages.
//!
//! Both the producers and the consumers of events depend on this crate.
//!
//! ```no_run
//! use dltop_trace::format::{self, Decoder, Item};
//! use dltop_trace::Record;
//!
//! let mut scanner = format::open("run.dltrace".as_ref())?;
//! let (mut decoder, mut repeats) = (Decoder::default(), 0);
//! while let Some(piece) = scanner.next_piece()? {
//!     decoder.decode(&piece, |item| {
//!         repeats += u64::from(matches!(item, Item::Record(_, Record::Op(op)) if op.repeats()));
//!     });
//! }
//! println!("{repeats} ops repeat an earlier one");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod control;
pub mod debug;
pub mod events;
pub mod format;
mod home;
mod identity;
pub mod measure;
mod model;
mod numbering;
pub mod quantity;
mod recent;
pub mod secrets;
pub mod spans;
pub mod spool;
pub mod switches;
pub mod torch_ranges;

pub use home::{HOME_VARIABLE, Home};
pub use identity::{Identity, IdentityHasher};
pub use model::*;
pub use numbering::Numbering;
pub use recent::GenerationalMap;
