//! How each framework spells a remedy.

use dltop_trace::Capabilities;

/// What a repeat in one of PyTorch's execution traces assumes, since no bytes can confirm it.
pub const EXECUTION_TRACE_ASSUMPTION: &str = "nothing wrote these tensors outside torch's \
    dispatcher, as NumPy, a CUDA graph or a C++ extension can, none was wrapped anew at an old \
    address, as by DLPack, and a layer's `eps` or scale is the same if its six decimals are";

/// What runs a program's ops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Framework {
    /// PyTorch. Other tools' traces get its advice too.
    PyTorch,
    /// dltop's own runtime.
    Runtime,
}

impl Framework {
    /// The framework behind a source of events. Only the runtime has an operation cache.
    pub fn of(capabilities: Capabilities) -> Self {
        if capabilities.contains(Capabilities::CACHE) { Self::Runtime } else { Self::PyTorch }
    }

    /// Whether it has the [`Optimization`](crate::Optimization)s.
    pub fn has_optimizations(self) -> bool {
        self == Self::Runtime
    }

    /// Whether it always reuses a GPU's freed memory, so that allocating there costs nothing.
    pub fn always_pools_device_memory(self) -> bool {
        self == Self::PyTorch
    }

    /// Its spelling of each remedy.
    pub fn idioms(self) -> &'static Idioms {
        match self {
            Self::PyTorch => &PYTORCH,
            Self::Runtime => &RUNTIME,
        }
    }
}

/// The code, or the clause of advice, for each remedy that depends on the framework.
#[derive(Debug)]
#[non_exhaustive]
pub struct Idioms {
    /// Code that turns gradients off.
    pub no_grad: &'static str,
    /// Code that cuts a tensor off from its graph.
    pub detach: &'static str,
    /// Code that reads a tensor's single number.
    pub item: &'static str,
    /// Code that copies a view, so that the rest of its memory can be freed.
    pub clone: &'static str,
    /// Code that selects elements by a mask.
    pub select: &'static str,
    /// Code that computes the gradients of some parameters only.
    pub backward_for_some: &'static str,
    /// The argument that stops attention from returning its weights.
    pub no_attention_weights: &'static str,
    /// Code that converts a layer's weights to autocast's type.
    pub cast_layer: &'static str,
    /// Code that lets the plan cache hold more plans.
    pub plan_capacity: &'static str,
    /// How to give workers to a loader that has none, if its loaders can be without.
    pub add_workers: Option<&'static str>,
    /// How to give a loader more workers, if one argument does it.
    pub raise_workers: Option<&'static str>,
    /// How to spare each epoch's new workers from reading a file again.
    pub persist_workers: &'static str,
    /// How to skip an update whose gradients have overflowed.
    pub skip_overflowed_update: &'static str,
}

const PYTORCH: Idioms = Idioms {
    no_grad: "torch.no_grad()",
    detach: "detach()",
    item: "item()",
    clone: "clone()",
    select: "where",
    backward_for_some: "backward(inputs=...)",
    no_attention_weights: "need_weights=False",
    cast_layer: "layer.to(torch.bfloat16)",
    plan_capacity: "set_plan_capacity",
    add_workers: Some(
        "give the DataLoader workers (`num_workers`), so that batches are made while the model \
         runs; an IterableDataset must then share its items out by `get_worker_info()`, or each \
         worker yields them all",
    ),
    raise_workers: Some("raise `num_workers`"),
    persist_workers: "pass `persistent_workers=True` to the DataLoader, or load it in the parent \
                      before the workers are forked",
    skip_overflowed_update: "call `scaler.step(optimizer)`, which skips such an update, and not \
                             `optimizer.step()`",
};

const RUNTIME: Idioms =
    Idioms { no_grad: "no_grad", add_workers: None, raise_workers: None, ..PYTORCH };
