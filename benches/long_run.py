"""Trains a tiny model on batches of several shapes, for as many steps as its argument says."""

import sys

import torch
from torch import nn

torch.set_num_threads(1)
model = nn.TransformerEncoderLayer(16, 2, 32)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, int(sys.argv[1]) + 1):
    optimizer.zero_grad()
    model(torch.randn(4 + step % 13, 2, 16)).square().mean().backward()
    optimizer.step()
