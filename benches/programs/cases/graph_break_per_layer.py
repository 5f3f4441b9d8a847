"""Each layer of a compiled model branches on a tensor's value, which splits the graph there.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        x = self.linear(x)
        peak = x.abs().max()
        if FIXED:
            return x / peak.clamp(min=1)
        return x / peak if peak.item() > 1 else x  # waste: graph-break


model = torch.compile(nn.Sequential(*[Layer() for _ in range(6)]), backend="eager")
total = torch.zeros(())
with torch.no_grad():
    for _step in range(300):
        total += model(torch.randn(16, 32)).std()
print(f"checksum {float(total):.3f}")
