//! Turns trace records into totals and findings.
//!
//! One [`Analysis`] serves live runs and saved traces alike, in bounded memory. It knows no
//! terminal and no framework, and what it counts never depends on a clock.
//!
//! ```no_run
//! use dltop_analysis::Analysis;
//! use dltop_trace::format::{self, Decoder};
//!
//! let mut scanner = format::open("run.dltrace".as_ref())?;
//! let (mut decoder, mut analysis) = (Decoder::default(), Analysis::default());
//! while let Some(piece) = scanner.next_piece()? {
//!     decoder.decode(&piece, |item| analysis.feed(item));
//! }
//! analysis.finish();
//! for finding in analysis.summary().findings {
//!     println!("{}: {}", finding.site().place, finding.advice().suggestion);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod activity;
mod compiled;
mod definitions;
mod device;
mod finding;
mod graph;
pub mod memory;
mod nesting;
mod process;
pub mod profile;
pub mod ranks;
pub mod resolve;
mod rules;
mod run;
mod step_reader;
mod step_trace;
mod summary;
pub mod text;
pub mod time;
mod timeline;
pub mod training;

pub use activity::{Activity, ActivityKind};
pub use compiled::{CompilationSummary, Compiled, Region, RegionFigures};
pub use definitions::{Definitions, Tensor};
pub use device::{Bound, DeviceSummary, DeviceTime, Gpu, KernelTotal, TracedTime, WaitTotal};
pub use finding::{Advice, Evidence, Finding, OpSpan, Origin, Period, Place, Read, Remedy, Site};
pub use profile::by_op::OpTotal;
pub use profile::spans::SpanTotal;
pub use ranks::SlowestRank;
pub use rules::{
    FlawedOp, NanOrigin, Needs, Page, Repetition, Rule, Straggling, TOO_FEW_STEPS, TensorStatistics,
};
pub use run::{Analysis, Observer, Options};
pub use step_reader::StepReader;
pub use step_trace::{LoopId, Span, SpanKind, StackFrame, StepTrace, TracedOp};
pub use summary::{ProcessSummary, Summary, Totals};
pub use timeline::{Step, StepFigures, StepLoop};
