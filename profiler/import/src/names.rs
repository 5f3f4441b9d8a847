//! What the names of PyTorch's ops and ranges say about them.

pub(crate) use dltop_trace::torch_ranges::OPTIMIZER_STEP;
use dltop_trace::torch_ranges::TorchRange;

/// What a span on a thread represents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// An op of the dispatcher's, such as `aten::linear`.
    Op,
    /// Anything else: a named range, a custom autograd function, a Triton kernel's launch.
    Other,
    Backward,
    OptimizerStep,
    ZeroGrad,
    Fetch {
        from_workers: bool,
    },
    Compiled,
    Step(Option<u64>),
}

pub(crate) const STEP: &str = "ProfilerStep#";

impl Role {
    pub fn of(name: &str) -> Self {
        let is_word =
            |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        match name.split_once("::") {
            Some((space, op)) if is_word(space) && is_word(op) => Self::Op,
            _ if is_autograd_name(name) => Self::Backward,
            _ if name.starts_with(STEP) => Self::Step(name[STEP.len()..].parse().ok()),
            _ if name.trim_end_matches(char::is_numeric).ends_with("Backward") => Self::Backward,
            _ => match TorchRange::named(name.as_bytes()) {
                Some(TorchRange::OptimizerStep) => Self::OptimizerStep,
                Some(TorchRange::ZeroGrad) => Self::ZeroGrad,
                Some(TorchRange::Fetch { from_workers }) => Self::Fetch { from_workers },
                Some(TorchRange::Compiled) => Self::Compiled,
                None => Self::Other,
            },
        }
    }

    /// As [`Role::of`], for a range. A program may call its own range `ForwardBackward`, but only a
    /// real node of the backward graph has an autograd `sequence` number.
    pub fn of_range(name: &str, sequence: Option<u64>) -> Self {
        match Self::of(name) {
            Self::Backward if sequence.is_none() && !is_autograd_name(name) => Self::Other,
            role => role,
        }
    }

    /// For the names of tools other than PyTorch.
    pub fn of_span(name: &str) -> Self {
        match name {
            "step" | "train_step" | "model_run" => Self::Step(None),
            _ => Self::Op,
        }
    }
}

fn is_autograd_name(name: &str) -> bool {
    name.starts_with("autograd::engine::evaluate_function") || name.starts_with("torch::autograd::")
}

/// Whether an op always returns a view. For `reshape` or `to`, only an execution trace can tell.
pub(crate) fn is_view(name: &str) -> bool {
    const VIEWS: [&str; 18] = [
        "t",
        "transpose",
        "permute",
        "view",
        "view_as",
        "_unsafe_view",
        "expand",
        "expand_as",
        "detach",
        "select",
        "slice",
        "narrow",
        "squeeze",
        "unsqueeze",
        "as_strided",
        "split",
        "chunk",
        "unbind",
    ];
    name.strip_prefix("aten::").is_some_and(|op| VIEWS.contains(&op))
}
