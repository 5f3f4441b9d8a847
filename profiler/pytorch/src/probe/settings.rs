//! Tells of settings that slow a program, with the lines that set them.

use std::sync::{Mutex, MutexGuard};
use std::{env, thread};

use dltop_pytorch_core::Description;
use dltop_pytorch_core::samples::Span;
use dltop_trace::{Owner, SettingKind, SlowSetting, StackId};

use super::host::Host;
use super::process::Probe;
use super::sampler::define_frame;
use super::{cells, gpu, lock};

/// With one of these set, OpenMP binds the calling thread to one core, which hides the others.
const BINDINGS: [&str; 4] = ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];

/// A forked child inherits them, with the settings themselves.
pub struct Setters {
    /// The frames of the last call that set each, outermost first. Most come before the first op.
    calls: Vec<(SettingKind, Vec<(Description, usize)>)>,
}

static SETTERS: Mutex<Setters> = Mutex::new(Setters { calls: Vec::new() });

pub fn lock() -> MutexGuard<'static, Setters> {
    lock::lock(&SETTERS)
}

/// The calling thread is about to change a setting.
pub fn note_setter(host: &Host, kind: SettingKind) {
    let frames = host.with_frames(|frames| {
        let frame = |depth| (frames.describe(depth), frames.positions()[depth].line_table);
        Vec::from_iter((0..frames.positions().len()).map(frame))
    });
    let calls = &mut lock().calls;
    calls.retain(|(other, _)| *other != kind);
    calls.push((kind, frames));
}

/// What is slow to ask, and seldom changes. It is read once in a thread's first step.
pub struct Environment {
    cores: Option<u32>,
    slow: Vec<SettingKind>,
    /// The stack of each setter that has been written.
    stacks: Vec<(SettingKind, Option<StackId>)>,
}

impl Environment {
    pub fn read() -> Self {
        let is = |name, values: &[&str]| env::var(name).is_ok_and(|it| values.contains(&&*it));
        let uses_gpu = gpu::is_in_use();
        let slow = [
            (uses_gpu && is("CUDA_LAUNCH_BLOCKING", &["1"]), SettingKind::BlockingLaunches),
            (
                uses_gpu && is("PYTORCH_NO_CUDA_MEMORY_CACHING", &["1"]),
                SettingKind::NoMemoryCaching,
            ),
            (
                is("TORCH_DISTRIBUTED_DEBUG", &["DETAIL"]) && env::var_os("WORLD_SIZE").is_some(),
                SettingKind::DistributedDebug,
            ),
        ];
        let is_bound = BINDINGS.iter().any(|name| env::var_os(name).is_some());
        Self {
            cores: thread::available_parallelism()
                .ok()
                .filter(|_| !is_bound)
                .map(|it| it.get() as u32),
            slow: slow.into_iter().filter_map(|(holds, kind)| holds.then_some(kind)).collect(),
            stacks: Vec::new(),
        }
    }

    /// Records the settings that slow the calling thread's step.
    pub fn record(&mut self, probe: &Probe) {
        let torch = &probe.host.torch.functions;
        let crowded = torch.threads().zip(self.cores).filter(|(threads, cores)| threads > cores);
        let mut kinds = self.slow.clone();
        kinds.extend(torch.is_detecting_anomalies().then_some(SettingKind::AnomalyMode));
        kinds.extend(crowded.map(|_| SettingKind::TooManyThreads));
        for kind in kinds {
            let threads_and_cores = crowded.filter(|_| kind == SettingKind::TooManyThreads);
            let setting = SlowSetting { kind, stack: self.setter(probe, kind), threads_and_cores };
            probe.recorder.write(|writer| writer.emit(setting));
        }
    }

    fn setter(&mut self, probe: &Probe, kind: SettingKind) -> Option<StackId> {
        if let Some(&(_, stack)) = self.stacks.iter().find(|(other, _)| *other == kind) {
            return stack;
        }
        let call = lock().calls.iter().find(|(other, _)| *other == kind).cloned();
        let mut frames = Vec::new();
        for (place, line_table) in call.map(|(_, frames)| frames).unwrap_or_default() {
            let cell = cells::lock().find(line_table, &place.file);
            let file = probe.host.sources.load_text(&place.file, cell.as_deref());
            let line = place.line + cell.map_or(0, |cell| cell.lines_before);
            frames.extend((file.owner != Owner::Framework).then_some((file, line, place)));
        }
        let stack = probe.recorder.write(|writer| {
            frames.iter().fold(None, |caller, (file, line, place)| {
                let Description { function, column, end_column, .. } = place;
                let span = Span { line: *line, column: *column, end_column: *end_column };
                Some(define_frame(writer, caller, (file, file.owner), function, span))
            })
        })?;
        self.stacks.push((kind, stack));
        stack
    }
}
