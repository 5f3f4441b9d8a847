"""Keeps the result of an expression until something that it reads changes.

A write to a tensor is seen by torch's copy-on-write flag, which also `.data` and fused optimisers
clear. The expression simply runs whenever a cache could be wrong: while gradients are recorded, in
training mode, with hooks, under `torch.compile`, or on a torch whose flag does not work.
"""

from __future__ import annotations

import importlib
import inspect
import types
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MAX_RESULTS = 1024
# An expression whose inputs have changed this often in a row is not kept any more.
_MAX_MISSES = 4

_results: dict[object, tuple[list[_Input], torch.Tensor]] = {}
_misses: Counter[object] = Counter()
_writes: Counter[int] = Counter()
_sources: dict[str, str] = {}


def _is_unwritten(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))


def _flag_works() -> bool:
    try:
        tensor = torch.zeros(2, device="cpu")
        tensor._lazy_clone()
        was_set = _is_unwritten(tensor)
        tensor.data.add_(1)
        return was_set and not _is_unwritten(tensor)
    except (AttributeError, RuntimeError):
        return False


_IS_USABLE = _flag_works()


def _version(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for as long as a tensor is the same view of memory that nothing has written."""
    storage = tensor.untyped_storage()._cdata
    if not _is_unwritten(tensor):
        _writes[storage] += 1
        tensor._lazy_clone()
    return storage, _writes[storage], tensor.storage_offset(), tensor.stride()


class _Input:
    """A weight is known by its version. Any other tensor, and shared memory, by its content."""

    def __init__(self, tensor: torch.Tensor, by_content: bool) -> None:
        is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.untyped_storage().resizable()
        self.version = _version(tensor) if is_weight and not by_content else None
        self.tensor = tensor.detach() if self.version else tensor.detach().clone()

    def is_still(self, tensor: torch.Tensor) -> bool:
        if self.version:
            return _is_unwritten(tensor) and self.version == _version(tensor)
        return bool(torch.equal(self.tensor, tensor))


def _describe(value: Any, key: list[object], tensors: list[torch.Tensor]) -> bool:
    """Adds what a value holds to `key` and `tensors`. Returns whether that is all of it."""
    if isinstance(value, _PLAIN):
        key += [type(value), value]
    elif type(value) in (torch.Tensor, torch.nn.Parameter):
        key += [value.shape, value.dtype, value.device]
        key.append(id(value) if isinstance(value, torch.nn.Parameter) else None)
        tensors.append(value)
        needs_gradient = value.requires_grad and torch.is_grad_enabled()
        return value.layout == torch.strided and not needs_gradient
    elif isinstance(value, (tuple, list)):
        key.append(len(value))
        return all(_describe(item, key, tensors) for item in value)
    elif isinstance(value, torch.nn.Module):
        if value.training or value._forward_hooks or value._forward_pre_hooks:
            return False
        key.append(id(value))
        own = [it for it in vars(value).values() if isinstance(it, (*_PLAIN, tuple, torch.Tensor))]
        held = [*value._parameters.values(), *value._buffers.values(), *value._modules.values()]
        return _describe(own + held, key, tensors)
    elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return _describe(value.__self__, key, tensors)
    else:
        return False
    return True


def cached(compute: Callable[[], Any], *reads: object, by_content: bool = False) -> Any:
    """What `compute()` gives, which depends on `reads` alone."""
    if not _IS_USABLE or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return compute()
    parts: list[object] = [compute.__code__, torch.is_inference_mode_enabled()]
    for device in ("cpu", "cuda"):
        parts.append(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device))
    tensors: list[torch.Tensor] = []
    if not _describe(reads, parts, tensors) or _misses[key := tuple(parts)] >= _MAX_MISSES:
        return compute()
    if key in _results:
        inputs, result = _results[key]
        if all(each.is_still(tensor) for each, tensor in zip(inputs, tensors, strict=True)):
            _misses.pop(key, None)
            return result._lazy_clone()
        _misses[key] += 1
        del _results[key]
    result = compute()
    is_new = type(result) is torch.Tensor and not result.requires_grad
    if is_new and len(_results) < _MAX_RESULTS and _misses[key] < _MAX_MISSES:
        _results[key] = [_Input(tensor, by_content) for tensor in tensors], result.clone()
    return result


def replace(library: str, function: str, *, checksum: int, line: int, old: str, new: str) -> None:
    """Changes one expression of a library's function, if its file is the one that was checked."""
    try:
        module = importlib.import_module(library)
        source = inspect.getsource(module)
        if zlib.crc32(source.encode()) != checksum:
            raise ValueError("it is another version")
        lines = _sources.get(library, source).split("\n")
        rest = "\n".join(lines[line - 1 :]).replace(old, new, 1)
        _sources[library] = "\n".join([*lines[: line - 1], rest])
        target: Any = module
        code = compile(_sources[library], str(module.__file__), "exec", dont_inherit=True)
        for name in function.split("."):
            target = inspect.getattr_static(target, name)
            (code,) = (it for it in code.co_consts if getattr(it, "co_name", None) == name)
        target = inspect.unwrap(getattr(target, "fget", target))
        if target.__code__.co_firstlineno != code.co_firstlineno:
            raise ValueError("something else has replaced it")
        vars(module)["cached"] = cached
        target.__code__ = code
    except (AttributeError, ImportError, OSError, ValueError) as error:
        warnings.warn(f"{library}.{function} is left as it is: {error}", stacklevel=2)
