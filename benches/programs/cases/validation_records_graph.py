"""Validation sets eval() but not no_grad, so it keeps activations for a backward that never runs.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

layers = [nn.Conv2d(3, 16, 3, padding=1)]
for _ in range(6):
    layers += [nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)]
model = nn.Sequential(*layers)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
total = 0.0
for _step in range(8):
    loss = F.cross_entropy(model(torch.randn(2, 3, 48, 48)), torch.randint(0, 16, (2, 48, 48)))
    opt.zero_grad()
    loss.backward()
    opt.step()
model.eval()
for _step in range(10):
    with torch.set_grad_enabled(not FIXED):
        scores = model(torch.randn(16, 3, 48, 48))  # waste: unused-graph
    total += F.cross_entropy(scores, torch.randint(0, 16, (16, 48, 48))).item()
print(f"checksum {total:.3f}")
