"""One rank waits on a slow disk in every step, and the other waits for it.

Run with --fixed for the mended form; the checksum is the same.
"""

import datetime
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


def train(rank, store):
    patience = datetime.timedelta(seconds=15)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=patience)
    model = nn.parallel.DistributedDataParallel(nn.Linear(128, 128))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank)
    for _step in range(20):
        if rank == 1 and not FIXED:
            time.sleep(0.1)  # waste: straggler
        loss = model(torch.randn(32, 128)).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    if rank == 0:
        print(f"checksum {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(train, (f"file://{folder}/store",), nprocs=2, start_method="fork")
