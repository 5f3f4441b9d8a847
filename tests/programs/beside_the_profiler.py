"""Starts torch's profiler while dltop watches, and prints what it saw of the inner ops."""

import torch

x, w = torch.ones(2, 3), torch.ones(4, 3)
for _ in range(3):
    torch.nn.functional.linear(x, w)
    with torch.profiler.profile(record_shapes=True) as profiler:
        torch.nn.functional.linear(x, w)
    print({event.name: event.input_shapes[0] for event in profiler.events()})
