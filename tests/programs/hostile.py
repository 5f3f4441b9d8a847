"""Fills its names, paths, source and output with what a terminal, a shell or CI would obey."""

import importlib.util
from pathlib import Path

import torch
from torch import nn

COMMANDS = "\x1b]0;title\x07\x1b[6n\x1bP$q\x9b2J\x9d0;\u202e\u2066\u200f\x7f"
WASTE = """def work(x):
    for _ in range(8):
        y = (x @ x).{op}()  # {remark} ##[error]
    return y
"""


def load(name, source):
    Path(name).write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("generated", name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.work


remark = f"source{COMMANDS}"
first = load("+!touch obeyed;$(touch obeyed).py", WASTE.format(op="tanh", remark=remark))
second = load("-c`touch obeyed`.py", WASTE.format(op="sin", remark=remark))
caller = load(f"file{COMMANDS}.py", "def work(inner, x):\n    return inner(x) * x.cos()\n")


class Part(nn.Module):
    def forward(self, x, is_last):
        y = caller(first, x) + caller(second, x + 1)
        return y.cumsum(0) if is_last else y


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({f"module{COMMANDS}": Part()})

    def forward(self, x, is_last):
        with torch.profiler.record_function(f"range{COMMANDS}"):
            return self.parts[f"module{COMMANDS}"](x, is_last)


model = Model()
for step in range(4):
    total = model(torch.randn(128, 128), step == 3).sum().item()
    print(f"output{COMMANDS}\x1b\\ {total}", flush=True)
