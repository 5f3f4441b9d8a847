"""A table that is already in memory is read through a DataLoader, one row at a time.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

rows, labels = torch.randn(24576, 20), torch.randint(0, 2, (24576,))
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
if FIXED:
    batches = zip(rows.split(1024), labels.split(1024), strict=True)
else:
    batches = DataLoader(TensorDataset(rows, labels), batch_size=1024)
total = torch.zeros(())
for batch, target in batches:  # waste: input-wait
    loss = F.cross_entropy(model(batch), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
