//! The logic of sampling Python's stacks: where a frame stands, what its time goes to, and when to
//! look again.

mod kinds;
mod line_table;
mod pace;

pub use kinds::{Purpose, Sighting};
pub use line_table::{LineTable, Span};
pub use pace::Pace;
