//! What an op does, by its name. Every function but [`short_name`] takes a short name.

use dltop_trace::Scalar;
use serde::Serialize;

/// The op that cuts its result off from the autograd graph.
pub const DETACH: &str = "detach";

/// The call that starts a backward pass.
pub const BACKWARD: &str = "backward";

/// An op's name without the framework's namespace: `linear` for `aten::linear`.
pub fn short_name(name: &str) -> &str {
    name.strip_prefix("aten::").unwrap_or(name)
}

/// The op that computes the same into new memory: `add` for `add_`, and for `add` itself.
pub fn out_of_place(op: &str) -> &str {
    op.trim_end_matches('_')
}

/// The op that computes the same into its first input: `add_` for `add`.
pub fn in_place(op: &str) -> String {
    format!("{op}_")
}

/// The ops that a [`FusedOp`](crate::FusedOp) is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// `x + y`.
    Add,
    /// `x - y`.
    Subtract,
    /// `x * y`.
    Multiply,
    /// `x / y`.
    Divide,
    /// The hyperbolic tangent.
    Tanh,
    /// The logistic function.
    Sigmoid,
    /// A copy into existing memory.
    Copy,
}

/// What an out-of-place op computes, if it is one of those.
pub fn arithmetic(op: &str) -> Option<Arithmetic> {
    Some(match op {
        "add" => Arithmetic::Add,
        "sub" => Arithmetic::Subtract,
        "mul" => Arithmetic::Multiply,
        "div" => Arithmetic::Divide,
        "tanh" => Arithmetic::Tanh,
        "sigmoid" => Arithmetic::Sigmoid,
        "copy" => Arithmetic::Copy,
        _ => return None,
    })
}

/// Whether an op with these scalar arguments gives the same result with its two inputs swapped.
pub fn is_commutative(op: &str, scalars: &[(u8, Scalar)]) -> bool {
    // An `alpha` other than 1 scales only the second input.
    matches!(op, "add" | "mul" | "multiply")
        && scalars.iter().all(|(_, number)| *number == Scalar::Int(1))
}

/// Whether an elementwise op has an [`in_place`] form.
pub fn has_in_place_form(op: &str) -> bool {
    const OPS: &[&str] = &[
        "add",
        "mul",
        "multiply",
        "sub",
        "div",
        "pow",
        "square",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "neg",
        "abs",
        "exp",
        "expm1",
        "log",
        "log1p",
        "log2",
        "sin",
        "cos",
        "tanh",
        "erf",
        "sigmoid",
        "relu",
        "clamp",
        "clip",
        "clamp_min",
        "clamp_max",
        "round",
        "floor",
        "ceil",
        "sign",
        "masked_fill",
        "lerp",
        "addcmul",
        "addcdiv",
        "remainder",
        "nan_to_num",
    ];
    OPS.contains(&op)
}

/// Whether an elementwise op spends its time on arithmetic, and not on memory traffic.
pub fn is_compute_bound(op: &str) -> bool {
    matches!(op, "tanh" | "sigmoid" | "exp" | "log" | "sin" | "cos" | "erf")
}

/// Whether an op multiplies matrices, so that a slice of its result can be computed alone.
pub fn is_matrix_product(op: &str) -> bool {
    matches!(op, "einsum" | "linear" | "matmul" | "mm" | "bmm" | "addmm" | "baddbmm")
}

/// Whether an op multiplies rows by one matrix, which it reads whole however few they are.
pub fn applies_a_matrix(op: &str) -> bool {
    matches!(op, "linear" | "matmul" | "mm" | "addmm")
}

/// Whether an op is of the kind with which a layer applies its weights.
pub fn applies_weights(op: &str) -> bool {
    is_matrix_product(op)
        || matches!(op, "embedding" | "embedding_bag" | "bilinear" | "mv")
        || mixer(op).is_some() && !op.contains("softmax")
}

/// How a layer joins the positions of a sequence. Of several in a model, the greatest names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mixer {
    /// By a convolution.
    Convolution,
    /// By a state that it carries along.
    Recurrence,
    /// By attention.
    Attention,
}

/// How an op joins positions, if it can. A softmax does only over attention's scores.
pub fn mixer(op: &str) -> Option<Mixer> {
    match op {
        "lstm" | "gru" | "rnn_tanh" | "rnn_relu" => Some(Mixer::Recurrence),
        "conv1d" | "conv2d" | "conv3d" | "convolution" => Some(Mixer::Convolution),
        "softmax" | "_transformer_encoder_layer_fwd" => Some(Mixer::Attention),
        _ => op.contains("attention").then_some(Mixer::Attention),
    }
}

/// Whether an op is attention alone, on queries, keys and values with their positions on the axis before last.
pub fn is_attention_kernel(op: &str) -> bool {
    op == "scaled_dot_product_attention"
}

/// Whether an op with these scalar arguments is that kernel, with `is_causal`.
pub fn is_told_to_be_causal(op: &str, scalars: &[(u8, Scalar)]) -> bool {
    is_attention_kernel(op) && scalars.contains(&(5, Scalar::Bool(true)))
}

/// Whether an op with so many tensors is that kernel, and every query sees every key.
pub fn attends_to_all(op: &str, tensors: usize, scalars: &[(u8, Scalar)]) -> bool {
    is_attention_kernel(op) && tensors == 3 && !is_told_to_be_causal(op, scalars)
}

/// Whether a [`Mixer::Recurrence`] with these scalar arguments runs both ways.
pub fn is_bidirectional(scalars: &[(u8, Scalar)]) -> bool {
    scalars.contains(&(7, Scalar::Bool(true)))
}

/// Whether an op reduces an axis in a way that no mask before it can leave positions out of.
pub fn pools(op: &str) -> bool {
    op == "mean" || op.contains("pool")
}

/// Whether an op with these scalar arguments adds its inputs to a total or a list, in any order.
pub fn gathers(op: &str, scalars: &[(u8, Scalar)]) -> bool {
    match out_of_place(op) {
        "add" | "sub" => scalars.iter().all(|(_, number)| *number == Scalar::Int(1)),
        name => ["cat", "vstack", "hstack", "maximum", "minimum", "index_put", "index_add"]
            .contains(&name),
    }
}

/// Whether each row of the result is a projection of the same row of the first input.
pub fn projects_rows(op: &str) -> bool {
    op == "linear"
}

/// Whether an op with these scalar arguments normalises along the last of `rank` axes alone.
pub fn normalises_rows(op: &str, scalars: &[(u8, Scalar)], rank: usize) -> bool {
    match (op, scalars) {
        ("softmax" | "log_softmax", [(1, Scalar::Int(axis)), ..]) => {
            [-1, rank as i64 - 1].contains(axis)
        }
        // Argument 1, the shape to normalise over, has a single length.
        ("layer_norm", [(1, _), (next, _), ..]) => *next > 1,
        _ => false,
    }
}

/// Whether a backward op gives several gradients, and leaves out those that are not asked for.
pub fn can_skip_gradients(op: &str) -> bool {
    const FAMILIES: &[&str] = &["convolution", "_norm", "grid_sampler", "linear", "cudnn_rnn"];
    op.ends_with("_backward") && FAMILIES.iter().any(|family| op.contains(family))
}

/// Whether an op selects parts of its first input by index.
pub fn selects_by_index(op: &str) -> bool {
    matches!(op, "index" | "index_select")
}

/// Whether an op reads only the diagonal of a matrix.
pub fn reads_diagonal(op: &str) -> bool {
    matches!(op, "diag" | "trace")
}

/// Whether an op creates a tensor of zeros.
pub fn makes_zeros(op: &str) -> bool {
    op.contains("zeros")
}

/// Whether an op is the fused attention kernel, whose second result is the attention weights.
pub fn returns_attention_weights(op: &str) -> bool {
    op == "_native_multi_head_attention"
}

/// Whether an op inside [`ATTENTION_FUNCTION`](crate::layers::ATTENTION_FUNCTION) is the one that
/// averages the attention weights over the heads.
pub fn averages_attention_weights(op: &str) -> bool {
    op == "mean"
}

/// Whether an op takes a softmax, by itself or inside attention.
pub fn takes_softmax(op: &str) -> bool {
    op.contains("softmax") || op.contains("attention")
}

/// Whether an op gives NaN for a negative input, as logarithms, roots and powers do.
pub fn needs_positive_input(op: &str) -> bool {
    let is_variant = |suffix: &str| suffix.trim_matches(['_', 'f', '2', '1', '0']).is_empty();
    ["log", "sqrt", "rsqrt", "pow"].iter().any(|name| op.strip_prefix(name).is_some_and(is_variant))
}

/// Whether an op is used to replace NaNs, or masks a gradient in the backward pass.
pub fn replaces_nans(op: &str) -> bool {
    const OPS: &[&str] = &[
        "where",
        "choose_between",
        "nan_to_num",
        "masked_fill",
        "index",
        "index_put",
        "nansum",
        "nanmean",
        "nanmedian",
        "nanquantile",
        "fmax",
        "fmin",
        "threshold_backward",
        "hardtanh_backward",
        "relu_backward",
    ];
    OPS.contains(&out_of_place(op))
}

/// Whether an op only moves values, and computes nothing with them.
pub fn only_moves_values(op: &str) -> bool {
    const OPS: &[&str] = &[
        "to",
        "_to_copy",
        "type_as",
        "clone",
        "copy",
        "contiguous",
        "reshape",
        "flatten",
        "cat",
        "concat",
        "stack",
        "pad",
        "repeat",
        "index",
        "index_select",
        "gather",
        "embedding",
        "pin_memory",
        "fill",
        "full",
        "full_like",
        "new_full",
        "masked_fill",
        "index_put",
        "where",
        "choose_between",
        "assign",
        "assign_at",
        "from_slice",
        "trainable",
    ];
    OPS.contains(&out_of_place(op))
}

/// Whether a function or a method of this name usually gives a view, or tells of a tensor's type.
pub fn only_views(function: &str) -> bool {
    const NAMES: &[&str] = &[
        "view",
        "view_as",
        "reshape",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "permute",
        "transpose",
        "t",
        "expand",
        "expand_as",
        "chunk",
        "split",
        "unbind",
        "narrow",
        "detach",
        "meshgrid",
        "broadcast_tensors",
        "size",
        "dim",
        "numel",
        "len",
    ];
    NAMES.contains(&function)
}

/// Whether Python source starts with the call of a function that makes a tensor of a list.
pub fn constructs_a_tensor(code: &str) -> bool {
    let function = code.split_once('(').and_then(|(name, _)| name.rsplit_once('.'));
    function.is_some_and(|(module, name)| {
        ["torch", "th", "T"].contains(&module)
            && (["tensor", "as_tensor"].contains(&name) || name.ends_with("Tensor"))
    })
}

/// Whether some Python starts with a call of one of torch's functions.
pub fn calls_torch(code: &str) -> bool {
    ["torch.", "F.", "nn.functional."].iter().any(|module| code.starts_with(module))
}

/// Whether a line of Python returns items of its object's own tables, and calls nothing.
pub fn only_indexes(line: &str) -> bool {
    let code = line.split('#').next().unwrap_or_default().trim();
    code.starts_with("return ")
        && code.contains("self.")
        && code.contains('[')
        && !code.contains('(')
}

/// Whether an op can copy a tensor from one device to another.
pub fn is_transfer(op: &str) -> bool {
    matches!(op, "to" | "_to_copy" | "copy_" | "to_device")
}

/// The op by which autograd adds to a leaf's gradient.
pub const ACCUMULATE: &str = "add_";

/// Whether an op leaves zeros in all that it writes.
pub fn zeroes(op: &str, scalars: &[(u8, Scalar)]) -> bool {
    let is_zero =
        |(_, it): &(u8, Scalar)| matches!(*it, Scalar::Int(0)) || *it == Scalar::Float(0.0);
    match op.trim_start_matches("_foreach_") {
        "zero_" => true,
        "mul_" | "fill_" => scalars.first().is_some_and(is_zero),
        _ => false,
    }
}
