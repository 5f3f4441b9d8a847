"""Two ops give the same result in every step. The tiny one is held up for half a second once."""

import time

import torch

scale, table = torch.rand(8, requires_grad=True), torch.randn(256, 256)


def stall(saved):
    if step == 6:
        time.sleep(0.5)


for step in range(12):  # noqa: B007
    with torch.autograd.graph.saved_tensors_hooks(stall, lambda packed: packed):
        gain = scale.exp()  # tiny
    square = table @ table  # large
    (torch.randn(256, 256) @ square).sum().item() + (torch.randn(8) * gain.detach()).sum().item()
