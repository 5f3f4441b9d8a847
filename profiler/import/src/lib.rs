//! Reads the traces of other profilers into dltop's event model.
//!
//! A file is unpacked ([`container`]) and parsed in parallel ([`json`]) into small events
//! ([`chrome`], [`execution`]). Those are sorted by time ([`order`]), on disk if they are many, and
//! [`replay`]ed as the records that dltop's own recorder would have written.
//!
//! ```no_run
//! use dltop_import::Plan;
//! use dltop_trace::{Record, format::Item};
//!
//! let plan = Plan::new(&["run.pt.trace.json.gz".into()])?;
//! let mut kernels = 0;
//! for job in plan.jobs {
//!     job.items(&plan.progress, &mut |item| {
//!         kernels += u64::from(matches!(item, Item::Record(_, Record::Kernel(_))));
//!     })?;
//! }
//! println!("{kernels} kernels");
//! # Ok::<(), dltop_import::Error>(())
//! ```
#![allow(rustdoc::private_intra_doc_links, reason = "the modules are the map of the crate")]

mod chrome;
mod container;
mod convert;
mod error;
mod event;
mod execution;
mod flight;
mod foreign;
mod input;
mod job;
mod json;
mod names;
mod order;
mod plan;
mod progress;
mod replay;
mod texts;

pub use error::Error;
pub use job::Job;
pub use plan::{Plan, is_partial, native_traces};
pub use progress::Progress;
