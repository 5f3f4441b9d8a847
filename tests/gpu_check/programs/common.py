"""What the programs share. GPU_CHECK_DEVICE=cpu tries them with no GPU."""

import contextlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

DEVICE = os.environ.get("GPU_CHECK_DEVICE", "cuda")
IS_CUDA, IS_STAND_IN = DEVICE == "cuda", "--stand-in" in sys.argv
IS_CARD = IS_CUDA and not IS_STAND_IN


def synchronize() -> None:
    if IS_CUDA:
        torch.cuda.synchronize()


@contextlib.contextmanager
def profiled(path: str) -> Iterator[dict]:
    """Gives the kernels that torch.profiler saw, once it ends. Copies and fills are not kernels."""
    found = {}
    with torch.profiler.profile() as profiler:
        yield found
        synchronize()
    profiler.export_chrome_trace(path)
    events = json.loads(Path(path).read_text(errors="replace"))["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    found["calls"], found["duration_ns"] = len(kernels), 1e3 * sum(it["dur"] for it in kernels)
    found["names"] = Counter(it["name"] for it in kernels)


def finish(**figures: object) -> None:
    synchronize()
    memory = {
        "allocated": torch.cuda.max_memory_allocated() if IS_CUDA else 0,
        "reserved": torch.cuda.max_memory_reserved() if IS_CUDA else 0,
        "total": torch.cuda.mem_get_info()[1] if IS_CUDA else 0,
    }
    print(json.dumps(figures | memory))
    # Torch aborts if Python exits while autograd's thread still tidies up after a backward pass.
    time.sleep(0.2)
