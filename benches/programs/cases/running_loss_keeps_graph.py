"""A running validation loss keeps the activations of every step alive.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(64, 2048), nn.Tanh(), nn.Linear(2048, 10))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
total = torch.zeros(())
for _step in range(16):
    loss = F.cross_entropy(model(torch.randn(32, 64)), torch.randint(0, 10, (32,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.set_grad_enabled(not FIXED):
        held_out = F.cross_entropy(model(torch.randn(256, 64)), torch.randint(0, 10, (256,)))
    total += held_out  # waste: memory-growth
total = total.detach()
print(f"checksum {float(total):.3f}")
