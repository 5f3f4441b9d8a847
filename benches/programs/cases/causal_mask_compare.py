"""A constant triangular buffer is turned into a boolean mask on every forward pass.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self, length=384):
        super().__init__()
        self.q, self.k = nn.Linear(32, 32), nn.Linear(32, 32)
        lower = torch.ones(length, length).tril_()
        self.register_buffer("mask", lower == 0 if FIXED else lower)

    def forward(self, x):
        future = self.mask
        if not FIXED:
            future = self.mask == 0  # waste: step-invariant
        scores = torch.bmm(self.q(x), self.k(x).transpose(1, 2))
        return torch.bmm(scores.masked_fill_(future, -1e9).softmax(-1), x)


model = Attention()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
total = torch.zeros(())
for _step in range(12):  # hoist-above
    x, target = torch.randn(2, 384, 32), torch.randn(2, 384, 32)
    loss = F.mse_loss(model(x), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
