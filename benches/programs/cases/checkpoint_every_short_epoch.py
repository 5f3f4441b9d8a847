"""Epochs are short, and saving the whole state after each takes a large part of the run.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

trunk = nn.Embedding(40000, 128).requires_grad_(False)
model = nn.Sequential(trunk, nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 8))
opt = torch.optim.SGD(model[1:].parameters(), lr=0.05)
total = torch.zeros(())
with tempfile.TemporaryDirectory() as folder:
    for epoch in range(12):
        for ids in torch.randint(0, 40000, (5, 256)):
            loss = F.cross_entropy(model(ids), ids % 8)
            opt.zero_grad()
            loss.backward()
            opt.step()
            total += loss.detach()
        if epoch == 11 or not FIXED:
            torch.save(model.state_dict(), f"{folder}/last.pt")  # waste: checkpoint-stall
print(f"checksum {float(total):.3f}")
