"""A fixed teacher scores the same list of batches again in every epoch.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

teacher = nn.Sequential(
    nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 10)
).eval()
student = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))
opt = torch.optim.SGD(student.parameters(), lr=0.1)
batches, soft_labels = [torch.randn(128, 64) for _ in range(6)], {}
total = torch.zeros(())
for _epoch in range(8):
    for index, batch in enumerate(batches):
        if index not in soft_labels or not FIXED:
            with torch.no_grad():
                soft_labels[index] = teacher(batch).softmax(1)  # waste: epoch-invariant
        loss = F.cross_entropy(student(batch), soft_labels[index])
        opt.zero_grad()
        loss.backward()
        opt.step()
        total += loss.detach()
print(f"checksum {float(total):.3f}")
