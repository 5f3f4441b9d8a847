//! The framework's own modules and functions, as scopes and call stacks show them.

use serde::Serialize;

/// The function that computes multi-head attention. Its caller cannot reach the ops inside it.
pub const ATTENTION_FUNCTION: &str = "multi_head_attention_forward";

/// The method through which a tensor is deep-copied.
pub const DEEP_COPY: &str = "__deepcopy__";

/// Whether a module of this name is a loss, and so no layer of the model.
pub fn is_loss(module: &str) -> bool {
    module.ends_with("Loss")
}

/// A way in which the framework derives a weight from parameters on every call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum DerivedWeight {
    /// `torch.nn.utils.parametrize`.
    Parametrization,
    /// The older `torch.nn.utils.weight_norm`.
    WeightNorm,
}

impl DerivedWeight {
    /// Every way.
    pub const ALL: [Self; 2] = [Self::Parametrization, Self::WeightNorm];

    /// The end of the path of the file that derives the weight.
    pub fn file(self) -> &'static str {
        match self {
            Self::Parametrization => "/nn/utils/parametrize.py",
            Self::WeightNorm => "/nn/utils/weight_norm.py",
        }
    }

    /// How to derive the weight once for the whole run, if its parameters never change.
    pub fn once_per_run(self) -> &'static str {
        match self {
            Self::Parametrization => {
                "run the loop inside `with parametrize.cached():`, or call \
                 `parametrize.remove_parametrizations` on each module once it is loaded"
            }
            Self::WeightNorm => {
                "call `torch.nn.utils.remove_weight_norm` on each module once it is loaded"
            }
        }
    }

    /// How to derive it once in each step, if the framework has a way.
    pub fn once_per_step(self) -> Option<&'static str> {
        match self {
            Self::Parametrization => {
                Some("run each forward pass inside `with torch.nn.utils.parametrize.cached():`")
            }
            Self::WeightNorm => None,
        }
    }
}

/// Whether a function of this name is the body of a model, or passes a call on to one.
pub fn runs_a_model(function: &str) -> bool {
    function.contains("forward") || matches!(function, "__call__" | "wrapper")
}
