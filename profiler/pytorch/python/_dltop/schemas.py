"""What each op writes and whether it is random, from its schema and a short list of exceptions."""

from typing import Any

# An op tagged as random draws nothing when one of these arguments is zero or false.
_DROPOUT_RATES = {"dropout_p", "dropout"}
_TRAINING_FLAGS = {"train", "training"}

# Normalisations update these without declaring it, unless told that they are not training.
_STATISTICS = {"running_mean", "running_var"}
_UPDATE_FLAGS = {"training", "use_input_stats"}

# These are declared as writes, but change only how a tensor sees its memory.
_IN_PLACE_VIEWS = {
    f"aten::{name}_"
    for name in (
        *("as_strided", "detach", "requires_grad", "resize", "resize_as", "set"),
        *("squeeze", "swapaxes", "swapdims", "t", "transpose", "unsqueeze"),
    )
}

_COPIES = {"aten::clone", "aten::to", "aten::_to_copy", "aten::cat", "aten::concat"}

# The only sign of `numpy()` and `tolist()`.
_EXPORTS = {"aten::resolve_conj"}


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
    if schema.is_mutable and name not in _IN_PLACE_VIEWS:
        aliases = [argument.alias_info for argument in arguments]
        op["writes"] = [at for at, alias in enumerate(aliases) if alias and alias.is_write]
    if "running_mean" in names and "backward" not in name:
        op["updates"] = {"arguments": positions(_STATISTICS), "unless": positions(_UPDATE_FLAGS)}
    if _is_tagged_random(torch, schema):
        rates = _DROPOUT_RATES | ({"p"} if "dropout" in name else set())
        op["random_unless"] = positions(rates | _TRAINING_FLAGS)
    if "empty" in name or name == "aten::from_file":
        op["kind"] = "uninitialised"
    elif name in _COPIES:
        op["kind"] = "copy"
    elif name in _EXPORTS:
        op["kind"] = "export"
    return op


def _is_tagged_random(torch: Any, schema: Any) -> bool:
    overload = torch._C._get_operation_overload(schema.name, schema.overload_name)
    return overload is None or torch.Tag.nondeterministic_seeded in overload[2]
