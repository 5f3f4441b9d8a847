//! Widgets that several screens share.

mod activities;
pub mod ansi;
mod chart;
mod cost_table;
mod cursor;
mod listing;
mod plot;
mod table;

pub use activities::ActivityRow;
pub use chart::{Columns, curve, sparkline};
pub use cost_table::{Contents, CostTable, Figure};
pub use cursor::Cursor;
pub use listing::{Listing, Listings};
pub use plot::{Plot, brief, trend};
pub use table::{Column, Sort, Table};
