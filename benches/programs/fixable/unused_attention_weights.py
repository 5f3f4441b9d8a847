"""Attention maps are materialised and averaged over heads, then thrown away."""

# fix: dead-result
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
attention = nn.MultiheadAttention(64, 8)
opt = torch.optim.SGD(attention.parameters(), lr=0.1)
total = torch.zeros(())
for _step in range(10):
    x, target = (torch.randn(256, 2, 64), torch.randn(256, 2, 64))
    y, _ = attention(x, x, x)
    loss = F.mse_loss(y, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
