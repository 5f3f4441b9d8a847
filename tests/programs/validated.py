"""Trains and validates in turn, for some epochs or until a file named `stop` exists."""

import os
import sys
import time

import torch

model = torch.nn.Linear(256, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train() -> None:
    for _ in range(6):  # the training loop
        batch = torch.randn(256, 256)
        loss = (model(batch).tanh() + model(batch)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.004)


@torch.no_grad()
def validate() -> None:
    for _ in range(3):  # the validation loop
        model(torch.randn(8, 256)).sigmoid().mean().item()


for _ in range(int(sys.argv[1])):
    if os.path.exists("stop"):
        break
    train()
    validate()
