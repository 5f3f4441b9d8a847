"""A recursive inner function refers to itself, so the tensors it saw wait for the collector.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


def leaves(tree):
    found = []

    def visit(node):
        if isinstance(node, torch.Tensor):
            found.append(node)  # waste: memory-growth
        else:
            for child in node:
                visit(child)

    visit(tree)
    if FIXED:
        visit = None
    return found


model = nn.Linear(32, 1024)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
total = torch.zeros(())
for _step in range(200):
    outputs = [[model(torch.randn(128, 32))]]  # waste: memory-growth
    loss = sum(part.square().mean() for part in leaves(outputs))
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
