"""Keeps its last 100 batches of 256 KiB, and makes a NaN in step 20."""

import collections

import torch

model = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(6)])
optimizer, kept = torch.optim.Adam(model.parameters()), collections.deque(maxlen=100)
for step in range(250):
    kept.append(torch.randn(1024, 64))
    loss = model(kept[-1][:8]).square().mean() - (1e3 if step == 20 else 0)
    optimizer.zero_grad()
    loss.sqrt().backward()
    optimizer.step()
