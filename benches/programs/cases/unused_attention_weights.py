"""Attention maps are materialised and averaged over heads, then thrown away.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

attention = nn.MultiheadAttention(64, 8)
opt = torch.optim.SGD(attention.parameters(), lr=0.1)
total = torch.zeros(())
for _step in range(10):
    x, target = torch.randn(256, 2, 64), torch.randn(256, 2, 64)
    if FIXED:
        y, _ = attention(x, x, x, need_weights=False)
    else:
        y, _ = attention(x, x, x)  # waste: dead-result
    loss = F.mse_loss(y, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
