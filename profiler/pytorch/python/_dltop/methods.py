"""Shows the probe the built-in functions whose calls say what no op does."""

import builtins
import gc
import io
import posix
from typing import Any

from .native import Library


def watch(torch: Any, library: Library) -> None:
    base = torch._C.TensorBase
    owners = {
        base: ("data_ptr", "const_data_ptr", "untyped_storage", "apply_", "map_", "map2_"),
        torch._C: (
            *("_to_dlpack", "_to_dlpack_versioned", "_is_tracing", "_get_tracing_state"),
            *("_enter_dual_level", "_exit_dual_level", "_set_grad_enabled"),
            *("set_anomaly_enabled", "set_num_threads"),
        ),
        torch._C._ImperativeEngine: ("run_backward",),
        torch._C.DisableTorchFunctionSubclass: ("__enter__",),
        gc: ("collect",),
        builtins: ("exec", "eval"),
        io.FileIO: ("close",),
        posix: ("_exit", "write", "putenv", "unsetenv"),
    }
    functions = {
        name: vars(owner)[name]
        for owner, names in owners.items()
        for name in names
        if name in vars(owner)
    }
    # A CUDA graph that was captured unseen still shows as it is replayed.
    of_graphs = getattr(getattr(torch._C, "_CUDAGraph", None), "__dict__", {})
    for name in ("capture_begin", "replay"):
        if hasattr(of_graphs.get(name), "__func__"):
            functions[name] = of_graphs[name].__func__
    tensor = torch.empty(1, dtype=torch.float32, device="cpu")
    with io.FileIO(__file__) as file:
        samples = {
            "functions": {name: id(function) for name, function in functions.items()},
            "tensor_class": id(base),
            "tensor": id(tensor),
            "tensor_impl": tensor._cdata,
            "file_class": id(io.FileIO),
            "file": id(file),
            "descriptor": file.fileno(),
        }
        library.calibrate("watch_methods", samples)
