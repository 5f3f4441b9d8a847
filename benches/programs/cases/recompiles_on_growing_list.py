"""A compiled function takes a list that grows in every step, so it is compiled again each time.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

layer = nn.Linear(64, 64).requires_grad_(False)


@torch.compile(backend="eager")
def advance(state, history):
    return layer(state).tanh() + history[-1] / 2


state = torch.randn(32, 64)
history = [state]
for _step in range(24):
    state = advance(state, history[-1:] if FIXED else history)  # waste: recompile
    history.append(state)
print(f"checksum {float(torch.stack(history).std()):.3f}")
