//! The event model: what every source of events writes and every analysis reads.
//!
//! Fields are stored in the order of their declaration, so reordering one breaks stored traces.
//! `docs/trace-format.md` says how to extend the model.

/// Declares an enum stored as one byte. A code from a later release reads as `Unknown`.
macro_rules! open_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(from = "u8", into = "u8")]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* $variant,)*
            /// Written by a later release.
            Unknown,
        }

        impl From<u8> for $name {
            fn from(code: u8) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::Unknown,
                }
            }
        }

        impl From<$name> for u8 {
            fn from(value: $name) -> u8 {
                match value {
                    $($name::$variant => $code,)*
                    $name::Unknown => u8::MAX,
                }
            }
        }
    };
}

mod appended;
mod collectives;
mod compiler;
mod content;
mod definitions;
mod device;
mod holdings;
mod ids;
mod imported;
mod memory;
mod numbers;
mod ops;
mod run;
mod samples;
mod setup;
mod skeleton;
mod stalls;
mod steps;
mod training;

pub use appended::appended;
pub use collectives::*;
pub use compiler::*;
pub use content::*;
pub use definitions::*;
pub use device::*;
pub use holdings::*;
pub use ids::*;
pub use imported::*;
pub use memory::*;
pub use numbers::*;
pub use ops::*;
pub use run::*;
pub use samples::*;
pub use setup::*;
pub use skeleton::*;
pub use stalls::*;
pub use steps::*;
pub use training::*;

/// A kind of record.
pub(crate) trait Kind {
    /// What it is stored under.
    const CODE: u8;
}

/// Lists the record kinds once, with the codes that they are stored under.
macro_rules! records {
    ($($code:literal => $name:ident,)*) => {
        /// One entry of a trace: a definition that later entries refer to, or an event.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        #[allow(clippy::large_enum_variant, reason = "most records are ops, so a box would cost more")]
        pub enum Record {
            $(
                #[doc = concat!("See [`", stringify!($name), "`].")]
                $name($name),
            )*
        }

        $(impl From<$name> for Record {
            fn from(record: $name) -> Self {
                Self::$name(record)
            }
        })*

        $(impl Kind for $name {
            const CODE: u8 = $code;
        })*

        impl Record {
            pub(crate) fn code(&self) -> u8 {
                match self {
                    $(Self::$name(_) => $name::CODE,)*
                }
            }

            pub(crate) fn write_fields(&self, out: &mut Vec<u8>) {
                let written = match self {
                    $(Self::$name(record) => postcard::to_io(record, &mut *out).map(drop),)*
                };
                debug_assert!(written.is_ok(), "writing to memory cannot fail");
            }

            /// Calls `each` with the record, unless its kind is from a later release. Fields that a
            /// later release appended are ignored.
            ///
            /// Returning the record would copy it, at the size of the largest kind.
            pub(crate) fn read_fields(
                code: u8,
                bytes: &[u8],
                mut each: impl FnMut(&mut Self),
            ) -> postcard::Result<()> {
                match code {
                    $($code => each(&mut Self::$name(postcard::from_bytes(bytes)?)),)*
                    _ => {}
                }
                Ok(())
            }
        }
    };
}

records! {
    1 => Process,
    2 => Name,
    3 => Frame,
    4 => Source,
    5 => Layout,
    6 => BlindSpot,
    7 => Author,
    8 => Skeleton,
    9 => Group,
    32 => Op,
    33 => InnerOp,
    34 => Range,
    35 => Escape,
    36 => StepBegin,
    37 => StepEnd,
    38 => Alloc,
    39 => Free,
    40 => Gauges,
    41 => Metric,
    42 => End,
    43 => SessionBegin,
    44 => SessionEnd,
    45 => LoopEntry,
    46 => Load,
    47 => FirstUse,
    48 => Plan,
    49 => Switch,
    50 => Mark,
    51 => Scalars,
    52 => Cast,
    53 => Skipped,
    54 => Kernel,
    55 => DeviceWait,
    56 => Flaw,
    57 => OuterOp,
    58 => Nested,
    59 => CountedSteps,
    60 => StepDoubts,
    61 => StepRevision,
    62 => Test,
    64 => OpStatistics,
    65 => Compilation,
    66 => CompiledLines,
    67 => GraphBreak,
    68 => RegionCall,
    70 => Holding,
    71 => BackwardEnd,
    72 => Collected,
    73 => Resident,
    74 => FailedAlloc,
    75 => Exit,

    80 => Sample,
    81 => Collection,
    82 => SlowSetting,

    90 => Collective,
    91 => CollectiveEnd,
    92 => StalledThread,
    93 => StalledCall,
    94 => Stall,
    95 => Resumed,

    100 => QueueMark,
    101 => GpuReading,

    110 => Content,

    120 => Loss,
    121 => Activation,
    122 => Parameter,
    123 => Update,
    124 => ModelCall,
    125 => Batch,
}

impl Record {
    /// Whether this is a definition, which each segment that needs it repeats.
    pub fn is_definition(&self) -> bool {
        self.code() < 32
    }

    /// The names and the stack that an event refers to, which its segment must define.
    #[inline]
    pub fn references(&self) -> ([Option<NameId>; 2], Option<StackId>) {
        let name = |name| ([Some(name), None], None);
        let stack = |stack| ([None, None], stack);
        // There is no `_` arm, so that a new kind of record cannot be forgotten.
        match self {
            Self::Op(op) => ([Some(op.name), op.scope], op.stack),
            Self::Load(load) => ([Some(load.resource), None], load.stack),
            Self::InnerOp(op) => name(op.name),
            Self::OuterOp(op) => name(op.name),
            Self::Range(range) => name(range.name),
            Self::Metric(metric) => name(metric.name),
            Self::FirstUse(used) => name(used.resource),
            Self::Switch(switch) => name(switch.name),
            Self::Kernel(Kernel { name, launcher, .. }) => {
                ([Some(*name), launcher.map(|it| it.name)], launcher.and_then(|it| it.stack))
            }
            Self::DeviceWait(wait) => name(wait.name),
            Self::Compilation(compilation) => stack(Some(compilation.stack)),
            Self::CompiledLines(lines) => stack(Some(lines.stack)),
            Self::GraphBreak(found) => stack(Some(found.stack)),
            Self::RegionCall(call) => stack(Some(call.stack)),
            Self::Holding(holding) => ([holding.module, None], None),
            Self::FailedAlloc(failed) => stack(failed.stack),
            Self::Mark(mark) => stack(mark.stack),
            Self::Sample(sample) => stack(sample.stack),
            Self::SlowSetting(setting) => stack(setting.stack),
            Self::StepEnd(end) => stack(end.stack),
            Self::CountedSteps(counted) => stack(counted.stack),
            Self::Test(test) => ([test.name, None], None),
            Self::LoopEntry(entry) => stack(Some(entry.stack)),
            Self::Collective(collective) => stack(collective.stack),
            Self::StalledCall(call) => stack(call.collective.stack),
            Self::StalledThread(thread) => ([thread.op, None], thread.stack),
            Self::Loss(loss) => stack(loss.stack),
            Self::Activation(it) => ([Some(it.layer), None], it.stack),
            Self::Parameter(it) => ([Some(it.name), it.model], None),
            Self::Update(it) => ([Some(it.optimizer), None], it.stack),
            Self::ModelCall(it) => ([Some(it.model), None], it.stack),
            Self::Batch(it) => ([it.model, None], it.stack),
            Self::Process(_)
            | Self::Group(_)
            | Self::CollectiveEnd(_)
            | Self::Stall(_)
            | Self::Resumed(_)
            | Self::QueueMark(_)
            | Self::GpuReading(_)
            | Self::Name(_)
            | Self::Frame(_)
            | Self::Source(_)
            | Self::Layout(_)
            | Self::BlindSpot(_)
            | Self::Author(_)
            | Self::Skeleton(_)
            | Self::Escape(_)
            | Self::Collection(_)
            | Self::StepBegin(_)
            | Self::StepDoubts(_)
            | Self::StepRevision(_)
            | Self::Alloc(_)
            | Self::Free(_)
            | Self::Gauges(_)
            | Self::BackwardEnd(_)
            | Self::Collected(_)
            | Self::Resident(_)
            | Self::Exit(_)
            | Self::End(_)
            | Self::SessionBegin(_)
            | Self::SessionEnd(_)
            | Self::Plan(_)
            | Self::Scalars(_)
            | Self::Cast(_)
            | Self::Skipped(_)
            | Self::Flaw(_)
            | Self::Nested(_)
            | Self::Content(_)
            | Self::OpStatistics(_) => ([None, None], None),
        }
    }
}
