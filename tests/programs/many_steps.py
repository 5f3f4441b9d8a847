"""Runs 6,000 short steps, in a loop of the kind that is named."""

import sys

import torch
from torch import nn

STEPS = 6000
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)


def forward(model=model):
    return model(torch.randn(4, 8) + torch.linspace(0, 1, 8).exp()).sum()


def without_modules(x):
    # Enough ops that sampling begins early on a fast machine too.
    for layer in 4 * list(model):
        x = nn.functional.linear(x, layer.weight, layer.bias)
    return x


def training():
    done = 0
    while done < STEPS:
        optimizer.zero_grad()
        (loss := forward()).backward()
        optimizer.step()
        done += 1
    return loss.item()


@torch.no_grad()
def counted():
    total = 0.0
    for _ in range(STEPS):
        total += forward(without_modules).item()
    return total


@torch.no_grad()
def endless():
    results = []
    while len(results) < STEPS:
        results.append(forward(without_modules).item())
    return sum(results)


print(globals()[sys.argv[1]]())
