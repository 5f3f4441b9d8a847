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
//!     println!("{}: {}", finding.site().place, finding.suggestion());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod definitions;
mod detail;
mod detail_reader;
mod device;
mod finding;
mod graph;
mod live_bytes;
mod nesting;
mod op_totals;
mod process;
pub mod profile;
mod ranks;
mod rules;
mod run;
mod spans;
mod summary;
pub mod text;
mod timeline;
mod usage;

pub use definitions::Tensor;
pub use detail::{Detail, LoopId, Operand, Span, SpanKind, Stack, StackFrame, Traced};
pub use detail_reader::DetailReader;
pub use device::{DeviceSummary, DeviceTime, KernelTotal, WaitTotal};
pub use finding::{Advice, Evidence, Finding, Origin, Place, Read, Remedy, Site};
pub use live_bytes::LiveBytes;
pub use op_totals::OpTotal;
pub use ranks::SlowestRank;
pub use rules::nan_origin::{FlawedOp, NanOrigin};
pub use rules::{Page, Rule};
pub use run::{Analysis, Options};
pub use spans::SpanTotal;
pub use summary::{ProcessSummary, Summary, Totals};
pub use timeline::{Step, StepFigures, StepLoop};
pub use usage::{Amounts, Usage};
