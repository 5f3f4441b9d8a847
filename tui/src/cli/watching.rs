//! The arguments of the commands that watch a program.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum, ValueHint, value_parser};
use dltop_examples::DEMOS;
use dltop_runtime::Device;
use dltop_trace::debug::Breakpoint;
use dltop_trace::quantity;

/// The minimum for `--max-size`. A single chunk of events can be nearly this large.
const MIN_CAP_BYTES: f64 = 256e3;

#[derive(Args)]
pub struct Demo {
    /// Which example
    #[arg(default_value = DEMOS[0].name, value_parser = demo_names())]
    pub name: String,
    /// Run only the training process, with no screen
    #[arg(long, conflicts_with = "watch")]
    pub train: bool,
    /// Stop after this many steps
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// Run the fixed version, which wastes nothing
    #[arg(long)]
    pub fixed: bool,
    /// Where to train [default: cpu, or what DLTOP_DEVICE names]
    #[arg(long, value_parser = devices())]
    pub device: Option<Device>,
    /// For `transformer`: the text to learn from
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// For `warm-up`: make batches in worker processes, not threads
    #[arg(long)]
    pub processes: bool,
    #[command(flatten)]
    pub debugging: Debugging,
}

#[derive(Args, Clone, Default)]
pub struct Recording {
    /// How much to record [default: sampled for `run`, and otherwise all]
    #[arg(long, value_enum)]
    pub capture: Option<Capture>,
    /// Treat each pass of the Python loop at this line as a step, or each call of the function
    #[arg(long, value_name = "FILE:LINE", value_parser = parse_step_location)]
    pub step: Option<String>,
    #[command(flatten)]
    pub debugging: Debugging,
}

#[derive(Args, Clone, Default)]
pub struct Debugging {
    /// Also record tensor statistics, to find the op where a NaN began
    #[arg(long, value_enum, value_name = "WHAT")]
    pub watch: Option<Watch>,
    /// With a screen, pause at: nan, inf, op:NAME, FILE:LINE, module:PATH, step:N, redundant or
    /// alloc>SIZE
    #[arg(long = "break", value_name = "SPEC")]
    pub breakpoints: Vec<Breakpoint>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Watch {
    /// Adds the rule nan-origin
    Nan,
}

impl Recording {
    /// Returns these options with `capture` as the default capture mode.
    pub fn with_default_capture(&self, capture: Capture) -> Self {
        Self { capture: self.capture.or(Some(capture)), ..self.clone() }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Capture {
    /// Every op of every step
    All,
    /// Windows of steps, spaced to cost little; the steps between are counted and timed
    Sampled,
}

#[derive(Args)]
pub struct Launch {
    #[command(flatten)]
    pub recording: Recording,
    /// The command to run
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Args, Default)]
pub struct Saving {
    /// Save the trace here
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Keep the saved trace under this size, such as 200MB, by dropping its oldest steps
    #[arg(long, value_name = "SIZE", value_parser = parse_max_size, requires = "output")]
    pub max_size: Option<u64>,
    /// Keep no source text. Findings still name their files, lines and loops
    #[arg(long)]
    pub no_source: bool,
}

#[derive(Args, Default)]
pub struct Attach {
    /// How much to record [default: sampled, or all with --steps]
    #[arg(long, value_enum)]
    pub capture: Option<Capture>,
    /// The process to watch
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: u32,
    #[command(flatten)]
    pub saving: Saving,
    /// With no screen, record this many steps and detach. Prints the report unless -o is given
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// Treat each pass of the Python loop at this line as a step, or each call of the function
    #[arg(long, value_name = "FILE:LINE", value_parser = parse_step_location)]
    pub step: Option<String>,
    #[command(flatten)]
    pub debugging: Debugging,
}

fn devices() -> impl TypedValueParser<Value = Device> {
    PossibleValuesParser::new(Device::ALL.map(Device::name)).try_map(|name| name.parse::<Device>())
}

fn demo_names() -> PossibleValuesParser {
    PossibleValuesParser::new(
        DEMOS.iter().map(|demo| PossibleValue::new(demo.name).help(demo.about)),
    )
}

fn parse_max_size(text: &str) -> Result<u64, String> {
    let bytes = quantity::size(text)?;
    if bytes >= MIN_CAP_BYTES {
        Ok(bytes as u64)
    } else {
        Err(format!("it must be {}kB or more", MIN_CAP_BYTES / 1e3))
    }
}

/// Parses `FILE:LINE`. A file that exists is made absolute, as the program may change its working
/// directory. Any other name is kept, to match the end of a path.
fn parse_step_location(text: &str) -> Result<String, &'static str> {
    let parts = text
        .rsplit_once(':')
        .filter(|(file, line)| !file.is_empty() && matches!(line.parse::<u32>(), Ok(1..)));
    let (file, line) = parts.ok_or("it must be a file and a line, such as train.py:42")?;
    let file = std::fs::canonicalize(file).unwrap_or_else(|_| file.into());
    Ok(format!("{}:{line}", file.display()))
}
