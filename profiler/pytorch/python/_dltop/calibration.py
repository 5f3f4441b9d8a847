"""Shows the probe objects whose contents are known, so that it can find its way in any others.

Nothing here draws a random number, records a gradient or changes a setting.
"""

import inspect
import os
import sys
from typing import Any

from .native import Library

_DTYPES = {
    "float32": "f32",
    "float64": "f64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
    "float8_e4m3fnuz": "f8e4m3fnuz",
    "float8_e5m2fnuz": "f8e5m2fnuz",
    "float8_e8m0fnu": "f8e8m0",
    "complex64": "c64",
    "complex128": "c128",
    "int64": "i64",
    "int32": "i32",
    "int16": "i16",
    "int8": "i8",
    "uint64": "u64",
    "uint32": "u32",
    "uint16": "u16",
    "uint8": "u8",
    "bool": "bool",
}

# The probe keeps the addresses of these.
_KEPT_ALIVE: list[object] = []


def run(torch: Any, library: Library) -> None:
    _show_frames(torch, library)

    def ones(*shape: int, dtype: Any = torch.float32) -> Any:
        return torch.ones(shape, dtype=dtype, device="cpu")

    def storage(tensor: Any) -> int:
        return int(tensor.untyped_storage()._cdata)

    class Dispatching(torch.Tensor):  # type: ignore[misc]
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    base, left, right, result = ones(1000), ones(2), ones(2), ones(2)
    view = base.as_strided((3, 5, 7), (211, 31, 2), 13)
    wide = ones(1, 2, 3, 1, 2, 3)
    foreign = torch.frombuffer(bytearray(8), dtype=torch.float32)
    unusual = [
        torch.Tensor._make_subclass(Dispatching, ones(2)),
        torch._neg_view(ones(2)),
        ones(2, dtype=torch.complex64).conj(),
    ]
    meta = torch.empty(2, dtype=torch.float32, device="meta")
    dtypes = [
        (torch.empty(0, dtype=getattr(torch, name), device="cpu"), short)
        for name, short in _DTYPES.items()
        if hasattr(torch, name)
    ]
    weak = left.untyped_storage()._weak_ref()
    samples = {
        "torch_libraries": os.path.join(os.path.dirname(torch.__file__), "lib"),
        "view": view._cdata,
        "storage": storage(base),
        "data": base.data_ptr(),
        "wide": wide._cdata,
        "foreign_storage": storage(foreign),
        "weakly_held_storage": storage(left),
        "meta": meta._cdata,
        "unusual": [tensor._cdata for tensor in unusual],
        "dtypes": [(tensor._cdata, short, tensor.element_size()) for tensor, short in dtypes],
        "operands": [left._cdata, right._cdata, result._cdata],
    }
    try:
        library.calibrate("begin_calibration", samples)
        torch.div(left, right, rounding_mode="floor", out=result)
        torch.cat([left, right], -1)
        torch.dropout(left, 0.25, False)
        torch.empty(3, dtype=torch.float32, device="cpu")
    finally:
        torch.UntypedStorage._free_weak_ref(weak)
        library.calibrate("end_calibration", None)


def _show_frames(torch: Any, library: Library) -> None:
    caller = sys._getframe(1)
    code = caller.f_code
    module_call = inspect.unwrap(torch.nn.Module._wrapped_call_impl).__code__
    _KEPT_ALIVE.append(module_call)
    frames = {
        "version": sys.version_info[:2],
        # The innermost frame is that of `Library._send`, whose first local is the library.
        "receiver": id(library),
        "receiver_class": type(library).__name__,
        "depth": 3,
        "code": id(code),
        "file": id(code.co_filename),
        "name": id(code.co_name),
        "first_line": code.co_firstlineno,
        "line": caller.f_lineno,
        "module_call": id(module_call),
        "switch_interval": round(sys.getswitchinterval() * 1e6),
    }
    library.calibrate("check_frames", frames)
