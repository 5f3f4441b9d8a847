//! A make-believe `torch.compile`.

use std::panic::Location;

use dltop_trace::{Compilation, CompileOutcome, GraphBreak, Record, RegionFlags};

use super::recorder::{THREAD, with};

const DURATION_NS: u64 = 1_000_000_000;

/// A function that is compiled. Its first line is the one that makes this.
pub struct Compile {
    line: u32,
    versions: u32,
    flags: RegionFlags,
}

impl Compile {
    #[track_caller]
    pub fn function() -> Self {
        Self { line: Location::caller().line(), versions: 0, flags: RegionFlags::empty() }
    }

    /// As under `dynamic=False`.
    pub fn with_static_shapes(self) -> Self {
        Self { flags: RegionFlags::STATIC_SHAPES, ..self }
    }

    /// Compiles another version, which takes a second. The guards are those of the earlier ones.
    #[track_caller]
    pub fn again(&mut self, guards: &[&str]) {
        self.record(self.versions, guards, self.flags, CompileOutcome::Compiled);
        self.versions += 1;
    }

    /// Compiles the backward graph of the latest version, which takes another second.
    #[track_caller]
    pub fn backward(&self) {
        self.record(self.versions - 1, &[], RegionFlags::BACKWARD, CompileOutcome::Compiled);
    }

    #[track_caller]
    pub fn reach_the_limit(&self, guard: &str) {
        self.record(self.versions, &[guard], self.flags, CompileOutcome::Limit);
    }

    #[track_caller]
    fn record(&self, version: u32, guards: &[&str], flags: RegionFlags, outcome: CompileOutcome) {
        let at = Location::caller();
        with(|recorder| {
            let call = recorder.stack(at);
            let outer = recorder.caller.replace(call);
            let stack = recorder.stack_at(self.line, 0);
            recorder.caller = outer;
            let duration_ns = if outcome == CompileOutcome::Limit { 0 } else { DURATION_NS };
            let compilation = Compilation {
                number: recorder.next_id().0 as u32,
                thread: THREAD,
                stack,
                flags,
                version,
                outcome,
                guards: guards.iter().map(|&guard| guard.to_owned()).collect(),
                start: recorder.spend(duration_ns),
                duration_ns,
            };
            // The probe writes it again when another viewer joins.
            let again = Compilation { flags: flags | RegionFlags::EARLIER, ..compilation.clone() };
            [compilation, again].into_iter().for_each(|it| recorder.push(Record::from(it)));
        });
    }
}

/// `skipped` is the function that runs uncompiled because of it.
#[track_caller]
pub fn graph_break(reason: &str, skipped: Option<&str>) {
    let at = Location::caller();
    with(|recorder| {
        let stack = recorder.stack(at);
        let skipped = skipped.map(str::to_owned);
        recorder.push(GraphBreak { stack, reason: reason.to_owned(), skipped });
    });
}
