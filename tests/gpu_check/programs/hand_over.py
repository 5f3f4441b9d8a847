"""Starts torch.profiler twice, each time after the GPU has been at work for a while."""

import sys

import torch
from common import DEVICE, finish, profiled


def work() -> None:
    for _ in range(10):
        values.cos_().sum().item()


values, counts = torch.ones(1 << 16, device=DEVICE), []
for _ in range(2):
    work()
    with profiled(sys.argv[1]) as kernels:
        work()
    counts.append(kernels["calls"])
finish(kernels=counts)
