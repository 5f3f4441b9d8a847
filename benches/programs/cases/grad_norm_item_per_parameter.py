"""Gradient clipping pulls one Python number off the device for each parameter.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

model = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(64, 64), nn.Tanh())))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
total = torch.zeros(())
for _step in range(10):
    loss = F.mse_loss(model(torch.randn(32, 64)), torch.randn(32, 64))
    opt.zero_grad()
    loss.backward()
    grads = [p.grad for p in model.parameters()]
    if FIXED:
        scale = (
            torch.stack([g.norm() for g in grads]).norm().reciprocal_().mul_(0.02).clamp_(max=1.0)
        )
    else:
        squared = sum(g.norm().item() ** 2 for g in grads)  # waste: host-sync
        scale = min(1.0, 0.02 / squared**0.5)
    for g in grads:
        g.mul_(scale)
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
