"""Two ranks average their gradients after every micro-batch, though only one in eight updates.

Run with --fixed for the mended form; the checksum is the same.
"""

import contextlib
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


def train(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    net = nn.Sequential(nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1024))
    model = nn.parallel.DistributedDataParallel(net)
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    total = torch.zeros(())
    for step in range(32):
        updates = step % 8 == 7
        with model.no_sync() if FIXED and not updates else contextlib.nullcontext():
            loss = model(torch.randn(8, 1024)).square().mean()
            loss.backward()  # waste: redundant-collective
        if updates:
            opt.step()
            opt.zero_grad()
        total += loss.detach()
    if rank == 0:
        print(f"checksum {float(total):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(train, (f"file://{folder}/store",), nprocs=2, start_method="fork")
