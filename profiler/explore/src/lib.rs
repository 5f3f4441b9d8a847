//! Arranges a run for looking around in. It knows no terminal.
//!
//! A [`Breakdown`] groups the costs of a whole run. A [`TraceStore`] keeps the run on disk, so that any
//! step can be read again as a [`StepView`], with its flame chart and its graph.

mod breakdown;
pub mod compare;
mod dot;
mod flame;
mod graph;
mod lanes;
mod lines;
mod marks;
mod regions;
mod sampled;
mod spans;
mod step;
mod store;
mod tree;

pub use breakdown::Breakdown;
pub use dot::dot;
pub use flame::{Bar, Flame, Row, Tint, phase_name};
pub use graph::{Cut, FoldedGraph, Item, Kind, Node, ROOT};
pub use lines::{File, Line};
pub use marks::Mark;
pub use sampled::Sampled;
pub use step::StepView;
pub use store::{Hit, Player, Search, StoreWriter, StoredInterval, TraceStore, Track};
pub use tree::{Branch, Tree};

use std::hash::{BuildHasher, Hash};

/// Identifies a node by its path, so that it is found again in the next summary of the run.
fn key(parent: u64, name: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one((parent, name))
}
