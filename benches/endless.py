"""Runs tiny ops, and writes down the memory of this process and of its parent as it goes.

endless.py events|shapes STEPS FILE

Each step has 500 ops. Under `shapes`, no step's tensors have a shape that another's had.
"""

import json
import os
import sys
from pathlib import Path

import torch


def peak_resident(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


kind, steps, output = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
torch.set_num_threads(1)
weight = torch.zeros(2, requires_grad=True)
optimizer, levels = torch.optim.SGD([weight], 0.1), []
for step in range(1, steps + 1):
    for turn in range(100):
        # An axis of length 0 keeps the tensors' own memory out of the figures.
        x = torch.rand((step, turn, 0) if kind == "shapes" else 2)
        (x + 1).sin().cos().abs()
    weight.sum().backward()
    optimizer.step()
    if step in (steps // 5, steps // 2, steps):
        levels.append([peak_resident(os.getpid()), peak_resident(os.getppid())])
output.with_suffix(".draft").write_text(json.dumps(levels))
output.with_suffix(".draft").rename(output)
