"""Autograd's anomaly detection was switched on for a bug hunt and never switched off.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

torch.autograd.set_detect_anomaly(not FIXED)  # waste: slow-setting
model = nn.Sequential(*[part for _ in range(8) for part in (nn.Linear(64, 64), nn.ReLU())])
opt = torch.optim.SGD(model.parameters(), lr=0.01)
total = torch.zeros(())
for _step in range(40):
    points = torch.randn(128, 64)
    loss = F.mse_loss(model(points), points.sin())
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
