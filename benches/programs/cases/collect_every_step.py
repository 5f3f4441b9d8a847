"""The loop forces a full garbage collection after every step, and it frees nothing.

Run with --fixed for the mended form; the checksum is the same.
"""

import gc
import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
total = torch.zeros(())
for _step in range(10):
    loss = F.cross_entropy(model(torch.randn(512, 256)), torch.randint(0, 10, (512,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
    if not FIXED:
        gc.collect()  # waste: gc-pause
print(f"checksum {float(total):.3f}")
