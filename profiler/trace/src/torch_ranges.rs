//! The names that PyTorch gives its own ranges, which the probe and the importer both recognise.

/// What the name of an optimiser's step starts with.
pub const OPTIMIZER_STEP: &str = "Optimizer.step#";

/// One of PyTorch's own ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TorchRange {
    /// An optimiser's `step`.
    OptimizerStep,
    /// Its `zero_grad`.
    ZeroGrad,
    /// The wait for a `DataLoader`'s next batch.
    Fetch {
        /// Whether other processes make it.
        from_workers: bool,
    },
    /// A region of `torch.compile`.
    Compiled,
}

impl TorchRange {
    /// The range of this name, if it is one of them.
    #[inline]
    pub fn named(name: &[u8]) -> Option<Self> {
        let starts = |prefix: &str| name.starts_with(prefix.as_bytes());
        let compiled = ["Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph"];
        if starts(OPTIMIZER_STEP) {
            Some(Self::OptimizerStep)
        } else if starts("Optimizer.zero_grad#") {
            Some(Self::ZeroGrad)
        } else if starts("enumerate(DataLoader)#") {
            Some(Self::Fetch { from_workers: starts("enumerate(DataLoader)#_MultiProcessing") })
        } else {
            compiled.into_iter().any(starts).then_some(Self::Compiled)
        }
    }
}
