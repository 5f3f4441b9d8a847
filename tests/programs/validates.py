"""Trains with a repeat, and validates with steps that are slower and have none.

Arguments: the numbers of training and of validation steps, then `--child` to train in another
process, or `--serve` to answer requests instead.
"""

import multiprocessing
import sys
import threading
import time

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))


def train(steps):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):  # trains
        batch = torch.randn(256, 64)
        loss = (model(batch) * model(batch)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.no_grad()
def answer():
    time.sleep(0.02)
    return model(torch.randn(8, 64)).sum().item()


def validate(steps):
    for _ in range(steps):  # validates
        answer()


if __name__ == "__main__":
    training, validation = int(sys.argv[1]), int(sys.argv[2])
    if "--serve" in sys.argv:
        for _ in range(validation):
            request = threading.Thread(target=answer)
            request.start()
            request.join()
        sys.exit()
    if "--child" in sys.argv:
        child = multiprocessing.get_context("spawn").Process(target=train, args=(training,))
        child.start()
        child.join()
    else:
        train(training)
    validate(validation)
