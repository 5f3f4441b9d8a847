"""Writes down what a program computes: its variables, models and optimisers, and what it reads."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# A larger tensor is looked at only in some steps, and one larger than the second never.
_SMALL = 1 << 20
_LARGEST = 1 << 28
_MAX_ITEMS = 256
_MAX_DEPTH = 3
_MAX_EVENTS_A_STEP = 2000
_WIDTH = 1 << 12
_PIECE = 1 << 22


def _digest_of_number(value: float) -> dict[str, object]:
    """It most likely comes from a tensor of single precision."""
    sums, checksum = [value] * 3, zlib.crc32(value.hex().encode())
    return {"shape": [], "checksum": checksum, "sums": sums, "norm": abs(value), "epsilon": 2**-23}


class Recorder:
    def __init__(self, torch: Any, write: Callable[[dict[str, object]], None]) -> None:
        self._torch, self._write = torch, write
        self._root = os.getcwd() + os.sep
        self._events = 0
        self._is_busy = False
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        generator = torch.Generator().manual_seed(0)
        self._columns = torch.randn(_WIDTH, 3, generator=generator, dtype=torch.float64)
        self._rows = torch.randn(_PIECE // _WIDTH, 3, generator=generator, dtype=torch.float64)
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(self._note_optimizer)
        for name in ("item", "tolist", "numpy"):
            setattr(torch.Tensor, name, self._noting_reads(getattr(torch.Tensor, name)))

    def note_output(self, module: object, output: object) -> None:
        self._note("output", f"the output of {type(module).__name__}", output)

    def look(self, whole: bool) -> None:
        """Writes down the program's own variables. With `whole`, the large ones too."""
        self._events, self._is_busy = 0, True
        # Each entry holds its tensor, so that no other can take its id.
        seen: dict[int, tuple[Any, dict[str, object]]] = {}
        for kind, name, value in self._variables():
            for path, tensor in self._tensors(name, value, _MAX_DEPTH):
                if tensor.numel() <= (_LARGEST if whole else _SMALL):
                    if id(tensor) not in seen:
                        seen[id(tensor)] = tensor, self._digest(tensor)
                    digest = seen[id(tensor)][1]
                    is_weight = kind == "state" or isinstance(tensor, self._torch.nn.Parameter)
                    self._write({"kind": "state" if is_weight else kind, "name": path, **digest})
            if isinstance(value, float) and math.isfinite(value):
                self._write({"kind": "number", "name": name, **_digest_of_number(value)})
        self._is_busy = False

    def _note_optimizer(self, optimizer: object, *_: object) -> None:
        self._optimizers.setdefault(optimizer, len(self._optimizers))

    def _noting_reads(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def read(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
            if not self._torch.compiler.is_compiling():
                self._note("read", "a value that the program reads", tensor)
            return method(tensor, *arguments, **keywords)

        return read

    def _note(self, kind: str, name: str, value: object) -> None:
        if self._is_busy or self._events > _MAX_EVENTS_A_STEP:
            return
        self._is_busy = True
        for path, tensor in self._tensors(name, value, 1):
            if tensor.numel() <= _LARGEST:
                self._events += 1
                self._write({"kind": kind, "name": path, **self._digest(tensor)})
        if self._events > _MAX_EVENTS_A_STEP:
            self._write({"has_more": True})
        self._is_busy = False

    def _variables(self) -> Iterator[tuple[str, str, object]]:
        yield "state", "the random state", self._torch.get_rng_state()
        for optimizer, number in list(self._optimizers.items()):
            weights = [each for group in optimizer.param_groups for each in group["params"]]
            for index, weight in enumerate(weights):
                yield "state", f"weight {index} of optimiser {number + 1}", weight
        scopes = [vars(sys.modules["__main__"])]
        frame: FrameType | None = sys._getframe()
        while frame:
            path = os.path.abspath(frame.f_code.co_filename)
            is_own = path.startswith(self._root) and "-packages" not in path
            if is_own and frame.f_locals is not scopes[0] and os.path.exists(path):
                scopes.append(dict(frame.f_locals))
            frame = frame.f_back
        variables = {name: value for scope in reversed(scopes) for name, value in scope.items()}
        for name, value in variables.items():
            if not name.startswith("__"):
                yield "variable", name, value

    def _tensors(self, name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        torch = self._torch
        items: list[tuple[str, object]] = []
        if isinstance(value, torch.Tensor):
            value = value.to_local() if hasattr(value, "to_local") else value
            is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
            is_dense = is_plain and value.layout == torch.strided and not value.is_nested
            if is_dense and not (value.is_meta or value.is_quantized):
                yield name, value
        elif type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            if value.dtype.kind in "fib" and value.dtype.isnative and value.size <= _SMALL:
                yield name, torch.from_numpy(value.copy())
        elif isinstance(value, torch.nn.Module):
            named = [*value.named_parameters(), *value.named_buffers()]
            yield from (each for key, it in named for each in self._tensors(f"{name}.{key}", it, 0))
        elif isinstance(value, (list, tuple)):
            items = [(f"[{index}]", item) for index, item in enumerate(value[:_MAX_ITEMS])]
        elif isinstance(value, dict):
            keyed = ((key, item) for key, item in value.items() if isinstance(key, (str, int)))
            items = [
                (f"[{key!r}]", item)
                for _, (key, item) in zip(range(_MAX_ITEMS), keyed, strict=False)
            ]
        elif self._is_the_programs(type(value)):
            items = [(f".{key}", item) for key, item in getattr(value, "__dict__", {}).items()]
        for suffix, item in items if depth else ():
            yield from self._tensors(name + suffix, item, depth - 1)

    def _is_the_programs(self, kind: type) -> bool:
        path = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        return os.path.abspath(path).startswith(self._root) and "-packages" not in path

    def _digest(self, tensor: Any) -> dict[str, object]:
        """A checksum of the bytes, and weighted sums that stay near if only rounding differs."""
        torch = self._torch
        checksum, squares, sums = 0, 0.0, torch.zeros(3, dtype=torch.float64, device="cpu")
        with torch.no_grad():
            flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
            for piece in flat.split(_PIECE) if flat.numel() else ():
                # A copy, since a pointer into the original would look like a write to a guard.
                piece = piece.to("cpu", copy=True, memory_format=torch.contiguous_format)
                raw = (ctypes.c_char * piece.nbytes).from_address(piece.data_ptr())
                checksum = zlib.crc32(raw, checksum)
                real = (piece.abs() if piece.is_complex() else piece).double()
                real = real.nan_to_num(1e6, 0, 0).clamp(-1e30, 1e30)
                rows = torch.nn.functional.pad(real, (0, -len(real) % _WIDTH)).view(-1, _WIDTH)
                sums += ((rows @ self._columns) * self._rows[: len(rows)]).sum(0)
                squares += float(real @ real)
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        # A sum in double precision still has the rounding of what it adds up.
        types = (tensor.dtype, torch.get_default_dtype()) if is_inexact else ()
        return {
            "shape": list(tensor.shape),
            "checksum": checksum,
            "sums": [float(each) for each in sums],
            "norm": squares**0.5,
            "epsilon": max((torch.finfo(each).eps for each in types), default=0.0),
        }
