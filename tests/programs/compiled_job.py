"""Runs a compiled function that has a graph break, until it is killed."""

import time

import torch


@torch.compile(backend="eager")
def halve(x):
    x = x.abs()
    if x.sum() > 0:  # graph-break
        x = x / 2
    return x


halve(torch.randn(4))
print("compiled", flush=True)
for _ in range(10_000):
    halve(torch.randn(4)).tolist()
    time.sleep(0.01)
