"""A moving average of the weights builds three full-size temporaries per parameter.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024))
average = [p.detach().clone() for p in model.parameters()]
opt = torch.optim.SGD(model.parameters(), lr=0.1)
total = torch.zeros(())
for _step in range(10):
    loss = F.mse_loss(model(torch.randn(8, 1024)), torch.randn(8, 1024))
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
    with torch.no_grad():
        for mean, p in zip(average, model.parameters(), strict=True):
            if FIXED:
                mean.lerp_(p, 0.1)
            else:
                mean.copy_(0.9 * mean + 0.1 * p)  # waste: temporaries
total += sum(mean.std() for mean in average)
print(f"checksum {float(total):.3f}")
