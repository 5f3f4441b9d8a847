//! Spools: the folders in which watched processes write their traces and viewers follow them.
//!
//! A spool holds one file per segment, each a trace that reads alone. So capping a spool is
//! deleting its oldest files.

mod folder;
mod follower;

pub use folder::{SPOOL_VARIABLE, SegmentName, Spool, is_held, sweep};
pub use follower::Follower;
