//! Spools: the folders in which watched processes write their traces for a viewer to follow.
//!
//! A stream is written as a sequence of small files, its parts. A spool has one reader, which
//! deletes each part once it has read it.

mod folder;
mod follower;

pub use folder::{PartName, SPOOL_VARIABLE, Spool, is_held, lock_file, sweep};
pub use follower::Follower;
