//! What a thread is seen to do, and what that says about the pass that it is in.

use dltop_trace::{OpFlags, Owner, Phase};

use crate::op::{Argument, Name, TopLevelOp};
use crate::path::CallPath;
use crate::schema::{Arithmetic, Kind};
use crate::stack::FrameFlags;

/// What a thread is about to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Observation<'a> {
    /// An op of the forward pass, with what it shows.
    Op(&'a Name, Evidence),
    /// A call of an `nn.Module` that no other module makes.
    ModuleCall {
        /// Whether autograd records ops.
        has_grad: bool,
    },
    /// A call of a region of `torch.compile`, or the replay of a CUDA graph.
    CompiledCall,
    /// A backward pass.
    Backward,
    /// An optimiser's step.
    OptimizerStep,
    /// Fetching a batch.
    Fetch,
    /// Zeroing gradients.
    ZeroGrad,
    /// One of the few ops that torch shows between windows.
    Sample,
}

bitflags::bitflags! {
    /// What a pass has done.
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub struct Evidence: u16 {
        /// It computed something new from tensors.
        const COMPUTES = 1;
        /// It called a module, which may only be a transform or a metric.
        const CALLS_A_MODULE = 1 << 1;
        /// It applied weights.
        const RUNS_A_MODEL = 1 << 2;
        /// It did so with gradients on.
        const RECORDS_GRADIENTS = 1 << 3;
        /// It ran a backward pass.
        const BACKWARD = 1 << 4;
        /// It updated weights, by an optimiser or by hand.
        const UPDATES = 1 << 5;
        /// It took a batch from a loader.
        const FETCHES = 1 << 6;
        /// Between windows, it did what a step of its loop does.
        const PRESUMED = 1 << 7;

        /// Any of these makes a pass more than preparation.
        const MODEL = Self::RUNS_A_MODEL.bits() | Self::BACKWARD.bits() | Self::UPDATES.bits();
        /// Any of these can be seen between windows.
        const MARKED = Self::CALLS_A_MODULE.bits() | Self::BACKWARD.bits();
    }
}

impl Observation<'_> {
    pub(super) fn evidence(self, is_capturing: bool) -> Evidence {
        match self {
            Self::Op(_, evidence) => evidence,
            Self::ModuleCall { .. } if is_capturing => Evidence::CALLS_A_MODULE,
            Self::ModuleCall { .. } => Evidence::CALLS_A_MODULE | Evidence::PRESUMED,
            Self::CompiledCall => Evidence::RUNS_A_MODEL,
            Self::Backward => Evidence::BACKWARD,
            Self::OptimizerStep => Evidence::UPDATES,
            Self::Fetch => Evidence::FETCHES,
            Self::ZeroGrad | Self::Sample => Evidence::empty(),
        }
    }
}

impl Evidence {
    /// Whether it has a forward and a backward pass of its own.
    pub(super) fn differentiates(self) -> bool {
        self.contains(Self::BACKWARD)
            && self.intersects(Self::COMPUTES | Self::RUNS_A_MODEL | Self::PRESUMED | Self::UPDATES)
    }

    /// Whether a backward pass may yet follow its forward pass.
    pub(super) fn awaits_backward(self) -> bool {
        self.contains(Self::RECORDS_GRADIENTS) && !self.contains(Self::BACKWARD)
    }

    /// What an op shows before its arguments are looked up.
    #[inline]
    pub(crate) fn of_call(op: &TopLevelOp) -> Self {
        let in_module = op.frame_flags.contains(FrameFlags::CALLING_A_MODULE);
        let needs_gradient = op.arguments.iter().any(|it| it.tensor.requires_grad);
        let has_grad = op.context.modes.grad;
        let is_product = op.arithmetic == Some(Arithmetic::Product);
        let applies_weights = match in_module {
            // With gradients off, only a weight needs one.
            true => is_product || op.kind == Kind::Unknown || needs_gradient && !has_grad,
            false => is_product && needs_gradient,
        };
        match applies_weights {
            true if needs_gradient && has_grad => Self::RUNS_A_MODEL | Self::RECORDS_GRADIENTS,
            true => Self::RUNS_A_MODEL,
            false => Self::empty(),
        }
    }

    /// What an op shows once it has ended.
    #[inline]
    pub(crate) fn of_result(op: &TopLevelOp) -> Self {
        let computes = op.kind == Kind::Ordinary
            && op.identity.is_some()
            && !op.flags.contains(OpFlags::VIEW)
            && !op.arguments.iter().any(Argument::is_written)
            && op.inputs().any(|(_, meta)| meta.elements() > 1);
        let applies_weights = op.frame_flags.contains(FrameFlags::CALLING_A_MODULE)
            && op.arguments.iter().any(|it| it.is_weight && it.tensor.requires_grad);
        match computes {
            true if applies_weights => Self::COMPUTES | Self::RUNS_A_MODEL,
            true => Self::COMPUTES,
            false => Self::empty(),
        }
    }
}

/// Whether an op that follows a backward pass updates a weight by hand. `is_old` says whether a
/// value is older than the step: an input that needs a gradient, as in an attack, is not. With
/// `has_hidden_gradients`, as under `torch.func`, any tensor may be a weight or a gradient.
pub(crate) fn is_update(
    op: &TopLevelOp,
    path: &CallPath,
    has_hidden_gradients: bool,
    is_old: impl Fn(&Argument) -> bool,
) -> bool {
    if op.context.phase != Phase::Forward {
        return false;
    }
    let is_gradient = |argument: &Argument| argument.contents.origin.is_from_gradient;
    let weights = || op.arguments.iter().filter(|it| it.is_weight && !is_gradient(it));
    let reads_gradient = op.arguments.iter().any(is_gradient);
    // Torch itself writes weights outside an optimiser only to load or to initialise them.
    let is_own_code = path.nodes.last().is_some_and(|node| node.owner != Owner::Framework);
    let is_assigned =
        |it: &Argument| is_old(it) || it.tensor.requires_grad && !op.context.modes.grad;
    if weights().any(|it| it.is_written() && (reads_gradient || is_own_code && is_assigned(it))) {
        return true;
    }
    match op.arithmetic {
        Some(Arithmetic::Sum) if has_hidden_gradients && is_own_code => {
            let mut tensors = op.inputs().filter(|(_, meta)| meta.elements() > 1);
            tensors.next().is_some_and(|(it, _)| is_old(it)) && tensors.any(|(it, _)| !is_old(it))
        }
        Some(Arithmetic::Sum) => reads_gradient && weights().any(&is_old),
        // NumPy or SciPy is about to do it.
        _ => op.kind == Kind::Export && weights().any(&is_old),
    }
}
