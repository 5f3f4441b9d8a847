"""Seeded models that give the same bits and launch the same kernels in every run.

models.py NAME [--profile FILE]

Large kernels take most of their time, since that of a small one depends on what ran before it.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
from common import DEVICE, IS_CARD, IS_CUDA, finish, profiled
from layers import descend, language_model, perceptron, words
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 8
BATCH, LENGTH, WIDTH = (32, 512, 1024) if IS_CARD else (2, 16, 64)
Losses = Iterator[Tensor]


def rows() -> tuple[Tensor, Tensor]:
    x = torch.randn(BATCH * LENGTH, WIDTH, device=DEVICE)
    return x, x.argmax(1)


def transformer() -> Losses:
    model = language_model(WIDTH, depth=2)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(STEPS):
        yield descend(model, optimizer, *words(BATCH, LENGTH))


def convolutions() -> Losses:
    channels, count, layers = WIDTH // 4, 2 * BATCH * STEPS, []
    for given in (3, channels, channels):
        layers += [nn.Conv2d(given, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU()]
    head = [nn.AvgPool2d(16), nn.Flatten(), nn.Linear(16 * channels, 10)]
    model = nn.Sequential(*layers, *head).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images = TensorDataset(torch.randn(count, 3, 64, 64), torch.randint(10, (count,)))
    for batch in DataLoader(images, 2 * BATCH, num_workers=2, pin_memory=IS_CUDA):
        yield descend(model, optimizer, *(it.to(DEVICE, non_blocking=True) for it in batch))


def compiled() -> Losses:
    from squash import squash

    model = perceptron(WIDTH).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # These choose kernels by timing them.
    options = {"triton.autotune_pointwise": False, "shape_padding": False}
    model = torch.compile(model, fullgraph=True, options=options)
    for _ in range(STEPS):
        x, y = rows()
        yield descend(model, optimizer, squash(x), y)


def graph() -> Losses:
    """A whole step is captured. Most kernels come from its replays."""
    model, (x, y) = perceptron(WIDTH).to(DEVICE), rows()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    side, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            descend(model, optimizer, x, y)
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(captured):
        loss = descend(model, optimizer, x, y)
    for _ in range(2 * STEPS):
        x.normal_()
        captured.replay()
        yield loss.clone()


def nccl() -> Losses:
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    backend = "nccl" if IS_CUDA else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(perceptron(WIDTH).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        loss = descend(model, optimizer, *rows())
        # With one rank, NCCL launches a kernel for a mean, and none for a sum.
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        yield loss
    dist.destroy_process_group()


def streams() -> Losses:
    """It keeps to the ops that the stand-in can launch."""
    weight = torch.ones(1 << (26 if IS_CARD else 20), device=DEVICE, requires_grad=True)
    optimizer, side = torch.optim.SGD([weight], lr=1e-3, foreach=False), torch.cuda.Stream()
    for step in range(STEPS):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x = weight.detach().mul(step).sin()
        torch.cuda.current_stream().wait_stream(side)
        loss = (weight * x).cos().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def main() -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    # A pool of compilers would still be starting when the program ends.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.manual_seed(0)
    with profiled(sys.argv[3]) if "--profile" in sys.argv else contextlib.nullcontext() as kernels:
        losses = list(globals()[sys.argv[1]]())
    finish(results=[repr(loss.item()) for loss in losses], profiler=kernels)


if __name__ == "__main__":
    main()
