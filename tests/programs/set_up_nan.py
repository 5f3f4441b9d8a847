"""A NaN begins in the third pass of a set-up loop, and then a model trains for four steps."""

import torch

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
tables = []
for size in range(9):
    tables.append((torch.ones(4) * (1.5 - size)).log())
for _ in range(4):
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
