"""Only a picture is optimised, but the network that judges it gets weight gradients too.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

judge = nn.Sequential(
    nn.Conv2d(3, 48, 3), nn.ReLU(), nn.Conv2d(48, 96, 3), nn.ReLU(), nn.Conv2d(96, 96, 3)
).eval()
judge.requires_grad_(not FIXED)
picture = torch.randn(1, 3, 40, 40, requires_grad=True)
opt = torch.optim.SGD([picture], lr=10.0)
total = torch.zeros(())
for _step in range(24):
    loss = -judge(picture).square().mean()  # waste: dead-result|untrained-parameter
    opt.zero_grad()
    loss.backward()  # waste: dead-result|untrained-parameter
    opt.step()
    total -= loss.detach()
print(f"checksum {float(total):.3f}")
