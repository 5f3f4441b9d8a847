//! Decides what a sample's time goes to.

use dltop_trace::{Owner, SampleFlags, ThreadState, TimeKind};

use crate::SourceFile;

bitflags::bitflags! {
    /// What it means that a function is on a stack.
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub struct Purpose: u16 {
        /// Compiling, or tuning a kernel.
        const COMPILING = 1;
        /// Saving state.
        const SAVING = 1 << 1;
        /// Pickling a tensor, which `torch.save` does for any reason, such as sending it.
        const PICKLING = 1 << 2;
        /// Making a batch or waiting for one, or starting or stopping a loader's workers.
        const FETCHING = 1 << 3;
        /// Calling a collective.
        const COMMUNICATING = 1 << 4;
        /// The native code that it calls without the GIL is torch's.
        const CALLS_OPS = 1 << 5;
        /// It is code that a compiler wrote. Its kernels run with the GIL held.
        const RUNS_KERNELS = 1 << 6;
        /// Noting the stack of an op, for anomaly mode.
        const NOTING_A_STACK = 1 << 7;
        /// It is the standard library's, so what it waits for is no collective.
        const WAITS_IN_PYTHON = 1 << 8;
        /// It is a loader's worker's main loop. After a fork, the frames around it are the parent's.
        const STARTS_A_WORKER = 1 << 9;
    }
}

impl Purpose {
    /// That of a function in a file.
    pub fn of(file: &SourceFile, function: &str) -> Self {
        let in_torch = &*file.path_in_torch;
        let is_in = |folders: &[&str]| folders.iter().any(|folder| in_torch.starts_with(folder));
        match (in_torch, function) {
            ("/_dynamo/convert_frame.py", _)
            | ("/_dynamo/backends/common.py", "_wrapped_bw_compiler")
            | ("/_inductor/compile_fx.py", "compile_fx" | "compile_fx_inner" | "bw_compiler")
            | (_, "autotune_to_one_config") => Self::COMPILING,
            ("/serialization.py", "save")
            | ("/distributed/checkpoint/state_dict_saver.py", _)
            | ("/jit/_serialization.py", "save") => Self::SAVING,
            ("/fx/traceback.py", "format_stack") => Self::NOTING_A_STACK,
            ("/utils/data/_utils/worker.py", "_worker_loop") => Self::STARTS_A_WORKER,
            ("/storage.py", "__reduce__") => Self::PICKLING,
            ("/utils/data/dataloader.py", "__next__" | "__iter__" | "_shutdown_workers")
            | ("/utils/data/_utils/fetch.py", "fetch") => Self::FETCHING,
            ("/distributed/distributed_c10d.py" | "/distributed/_functional_collectives.py", _) => {
                Self::COMMUNICATING
            }
            _ if is_in(&["/autograd/", "/nn/", "/optim/", "/_ops.py", "/_tensor.py"]) => {
                Self::CALLS_OPS
            }
            _ if file.name.starts_with("<eval_with_key>") => Self::CALLS_OPS,
            _ if file.owner == Owner::Framework && crate::compiler::is_inductors(&file.name) => {
                Self::RUNS_KERNELS
            }
            ("", "save_file" | "save_model") if file.name.contains("/safetensors/") => Self::SAVING,
            // The entry points of transformers, Accelerate and Lightning.
            ("", "save_pretrained" | "_save_checkpoint" | "save_checkpoint" | "save_state")
                if file.owner == Owner::Library =>
            {
                Self::SAVING
            }
            ("", _) if file.owner == Owner::Framework => Self::WAITS_IN_PYTHON,
            _ => Self::empty(),
        }
    }

    /// What a stack is for, given each frame's purpose from the outermost on.
    pub fn of_stack(frames: impl Iterator<Item = Self>) -> Self {
        frames.fold(Self::empty(), |outer, mut own| {
            if own == Self::STARTS_A_WORKER {
                return Self::empty();
            }
            own.set(Self::SAVING, own.contains(Self::SAVING) && !outer.contains(Self::PICKLING));
            (outer - Self::CALLS_OPS - Self::RUNS_KERNELS - Self::WAITS_IN_PYTHON) | own
        })
    }
}

/// What is known of a thread at one moment.
#[derive(Clone, Copy)]
pub struct Sighting {
    /// What its stack is for.
    pub purpose: Purpose,
    /// Whether it runs.
    pub state: ThreadState,
    /// Whether it holds the GIL.
    pub holds_gil: bool,
    /// Whether its innermost frame is at a call that has run an op.
    pub is_at_an_op: bool,
    /// Whether its process has made a collective call that is not over.
    pub has_open_collective: bool,
    /// If any thread is collecting garbage, whether it is this one, and whether that was forced.
    pub collection: Option<(bool, bool)>,
}

impl Sighting {
    /// The kind of its time, and its flags.
    pub fn classify(self) -> (TimeKind, SampleFlags) {
        let Self { purpose, state, holds_gil, is_at_an_op, has_open_collective, collection } = self;
        let wants_gil = state == ThreadState::WaitingForGil;
        // Torch releases the GIL for every op.
        let is_native = !holds_gil && (is_at_an_op || purpose.contains(Purpose::CALLS_OPS));
        let collection = collection.filter(|&(is_own, _)| is_own || wants_gil);
        let is_in_op = (is_native || purpose.contains(Purpose::RUNS_KERNELS))
            && !wants_gil
            && collection.is_none();
        // The backward pass and `Work.wait` wait for a collective in native code, which has no frame.
        let awaits_a_collective = has_open_collective
            && state == ThreadState::Blocked
            && !purpose.contains(Purpose::WAITS_IN_PYTHON);
        let kinds = [
            (purpose.contains(Purpose::COMPILING), TimeKind::Compile),
            (purpose.contains(Purpose::SAVING), TimeKind::Checkpoint),
            (collection.is_some(), TimeKind::Collector),
            (purpose.contains(Purpose::FETCHING), TimeKind::Input),
            (
                purpose.contains(Purpose::COMMUNICATING) || awaits_a_collective,
                TimeKind::Communication,
            ),
            (is_in_op, TimeKind::Ops),
            (wants_gil || holds_gil || state == ThreadState::Running, TimeKind::Python),
        ];
        let mut flags = SampleFlags::empty();
        flags.set(SampleFlags::IN_OP, is_in_op);
        flags.set(SampleFlags::COMPILED, is_in_op && purpose.contains(Purpose::RUNS_KERNELS));
        flags.set(SampleFlags::HOLDS_GIL, holds_gil);
        flags.set(SampleFlags::FORCED, collection.is_some_and(|(_, is_forced)| is_forced));
        flags.set(SampleFlags::ANOMALY_MODE, purpose.contains(Purpose::NOTING_A_STACK));
        let kind = kinds.into_iter().find(|(holds, _)| *holds).map(|(_, kind)| kind);
        let is_waiting = matches!(state, ThreadState::Sleeping | ThreadState::Blocked);
        // Native code can block with the GIL held.
        let kind = kind.filter(|&kind| !(kind == TimeKind::Python && is_waiting));
        (kind.unwrap_or(TimeKind::Other), flags)
    }
}
