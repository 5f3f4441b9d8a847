"""What each op writes and whether it is random, from its schema and a short list of exceptions."""

import re
from typing import Any

# An op tagged as random draws nothing when one of these arguments is zero or false.
_DROPOUT_RATES = {"dropout_p", "dropout"}
_TRAINING_FLAGS = {"train", "training"}

# Normalisations update these without declaring it, unless told that they are not training.
_STATISTICS = {"running_mean", "running_var"}
_UPDATE_FLAGS = {"training", "use_input_stats"}
_NOT_UPDATING = ("backward", "no_training", "no_update", "quantized")

# These are declared as writes, but change only how a tensor sees its memory.
_IN_PLACE_VIEWS = {
    f"aten::{name}_"
    for name in (
        *("as_strided", "detach", "requires_grad", "resize", "resize_as", "set"),
        *("squeeze", "swapaxes", "swapdims", "t", "transpose", "unsqueeze"),
    )
}

# These are declared as writes too, but only tell the allocator or autograd something.
_NOTES = {"aten::record_stream", "aten::retain_grad"}

_COPIES = {"aten::clone", "aten::to", "aten::_to_copy", "aten::cat", "aten::concat"}

# The commonest of the ops that never copy, so that their arguments need no reading.
_VIEWS = {
    f"aten::{name}"
    for name in (
        *("t", "transpose", "permute", "view", "_unsafe_view", "expand", "detach"),
        *("select", "slice", "squeeze", "unsqueeze"),
    )
}

# The only sign of `numpy()` and `tolist()`.
_EXPORTS = {"aten::resolve_conj"}

# These overwrite their first argument without reading it.
_REPLACING = {
    f"aten::{name}_"
    for name in ("copy", "zero", "fill", "normal", "uniform", "_foreach_zero", "_foreach_copy")
}

# How a layer applies its weights, and how a gradient is applied by hand.
_PRODUCTS = {
    *("linear", "bilinear", "matmul", "mm", "mv", "bmm", "addmm", "addmv", "baddbmm", "einsum"),
    *("tensordot", "embedding", "embedding_bag", "lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("_sparse_mm", "_sparse_addmm", "_transformer_encoder_layer_fwd"),
}
_PRODUCT_PATTERN = re.compile(r"conv(_transpose)?\dd|convolution|attention|_cell$|_mm$")
_SUM_PATTERN = re.compile(r"(_foreach_)?(r?sub(tract)?|add(cmul|cdiv)?|lerp)_?")

# The products whose batch is not their first argument.
_DATA_POSITIONS = dict.fromkeys(("embedding", "embedding_bag", "addmm", "baddbmm"), 1)

# The argument that can show padding, and how it does.
_PADDING_SIGNS = {
    "scaled_dot_product_attention": ("attn_mask", "allowing"),
    "_native_multi_head_attention": ("mask", "hiding"),
    "_transformer_encoder_layer_fwd": ("mask", "hiding"),
    "softmax": ("self", "scores"),
    "embedding": ("indices", "tokens"),
    "cross_entropy_loss": ("target", "targets"),
    "nll_loss_nd": ("target", "targets"),
}

_FILLINGS = ("zeros", "ones", "full")
_NAMES_BY_CATEGORY = {
    "blank": {form.format(name) for name in _FILLINGS for form in ("{}", "{}_like", "new_{}")},
    "concat": {"cat", "concat", "concatenate", "hstack", "vstack"},
    # Besides those that are tagged so.
    "elementwise": {"copy_", "multiply", "hardswish", "leaky_relu"},
    "host_read": {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"},
    # Besides those whose result's size is tagged as depending on the data.
    "informative": {"_linalg_check_errors", "_pack_padded_sequence"},
}
_CATEGORIES = {
    f"aten::{name}": category for category, names in _NAMES_BY_CATEGORY.items() for name in names
}


def describe_all(torch: Any) -> list[dict[str, object]]:
    """Every built-in op. The probe assumes the worst of any other."""
    schemas = torch._C._jit_get_all_schemas()
    return [_describe(torch, schema) for schema in schemas if schema.name.startswith("aten::")]


def _describe(torch: Any, schema: Any) -> dict[str, object]:
    name, arguments = schema.name, schema.arguments
    names = [argument.name for argument in arguments]

    def positions(wanted: set[str]) -> list[int]:
        return [position for position, each in enumerate(names) if each in wanted]

    op: dict[str, object] = {"name": name, "overload": schema.overload_name}
    overload = torch._C._get_operation_overload(name, schema.overload_name)
    tags = overload[2] if overload else [torch.Tag.nondeterministic_seeded]
    if schema.is_mutable and name not in _IN_PLACE_VIEWS | _NOTES:
        aliases = [argument.alias_info for argument in arguments]
        writes = [at for at, alias in enumerate(aliases) if alias and alias.is_write]
        op["writes"] = writes
        op["replaces"] = [at for at in writes if arguments[at].is_out or name in _REPLACING]
    if "running_mean" in names and not any(word in name for word in _NOT_UPDATING):
        op["updates"] = {"arguments": positions(_STATISTICS), "unless": positions(_UPDATE_FLAGS)}
    if torch.Tag.nondeterministic_seeded in tags:
        rates = _DROPOUT_RATES | ({"p"} if "dropout" in name else set())
        op["random_unless"] = positions(rates | _TRAINING_FLAGS)
    if name in _NOTES:
        op["kind"] = "view"
    elif "empty" in name or name == "aten::from_file":
        op["kind"] = "uninitialised"
    elif name in _COPIES:
        op["kind"] = "copy"
    elif name in _EXPORTS:
        op["kind"] = "export"
    elif name == "aten::lift_fresh":
        op["kind"] = "import"
    elif name in _VIEWS:
        op["kind"] = "view"
    short = name.removeprefix("aten::")
    if short in _PRODUCTS or _PRODUCT_PATTERN.search(short):
        op["arithmetic"] = "product"
        op["data_position"] = _DATA_POSITIONS.get(short, 0)
    elif _SUM_PATTERN.fullmatch(short):
        op["arithmetic"] = "sum"
    argument, sign = _PADDING_SIGNS.get(short, ("", ""))
    if sign and argument in names:
        op["padding"] = (names.index(argument), sign)
    if "empty" in name:
        op["category"] = "blank"
    elif name in _CATEGORIES or torch.Tag.pointwise in tags:
        op["category"] = _CATEGORIES.get(name, "elementwise")
    # That of `index` does so only with a mask, and then it calls `nonzero`.
    elif torch.Tag.dynamic_output_shape in tags and name != "aten::index":
        op["category"] = "informative"
    return op
