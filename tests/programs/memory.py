"""Runs each named scenario in a process of its own, and notes its name and its pid in `pids`.

`job` and `killed` run in this process.
"""

import ctypes
import gc
import os
import signal
import sys
import time
import traceback

import numpy as np
import torch
from torch import nn

MIB = 1 << 20
PR_SET_PTRACER = 0x59616D61
torch.set_num_threads(1)


def model():
    """2 MiB of parameters, which save 3 MiB for a batch of 1 MiB."""
    return nn.Sequential(
        nn.Linear(512, 512, bias=False), nn.GELU(), nn.Linear(512, 512, bias=False)
    )


def train(net, steps, each=lambda step: None, rows=512, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(net.parameters())
    batch = torch.ones(rows, 512)
    for step in steps:  # the loop
        loss = net(batch).abs().sum()  # forward
        each(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def kinds():
    train(model(), range(3))


def mapped():
    torch.save(model().state_dict(), "weights.pt")
    # Some versions of torch leave what they have saved in a cycle.
    gc.collect()
    with torch.device("meta"):
        net = model()
    net.load_state_dict(torch.load("weights.pt", mmap=True), assign=True)
    net[0].requires_grad_(False)
    table = torch.from_numpy(np.ones(4 * MIB, "u1"))
    train(net, range(3), lambda step: table[step].item() + table.max().item())


def cycle():
    class Node:
        def __init__(self):
            self.result = torch.randn(64, 1024)  # in a cycle
            self.callbacks = [self.__repr__, *([] for _ in range(50))]

    # Python 3.13 collects less often.
    gc.set_threshold(700)
    train(model(), range(40), lambda _: Node(), rows=2)


def outside():
    kept = []
    train(model(), range(12), lambda _: kept.append(np.ones(16 * MIB, "u1")), rows=2)


def as_arrays():
    kept = []
    train(model(), range(12), lambda _: kept.append(torch.rand(2 * MIB).numpy()), rows=2)  # arrays


def buffers_that_fill():
    arrays, tensors = np.zeros((12, 16 * MIB), "u1"), torch.empty(12, 4 * MIB)
    train(
        model(), range(12), lambda step: (arrays[step].fill(1), tensors[step].fill_(step)), rows=2
    )


def search():
    for rows in (1 << 40, 1 << 39, 2):
        try:
            return train(model(), range(3), rows=rows)
        except RuntimeError:
            continue


def refused():
    train(model(), range(3), lambda step: torch.ones(1 << 45 if step == 2 else 1))  # too much


def gpu():
    weight = torch.ones(MIB, device="cuda", requires_grad=True)
    optimizer, pinned = torch.optim.SGD([weight], lr=0.1, foreach=False), []
    for step in range(10):
        pinned.append(torch.empty(MIB, pin_memory=True).fill_(step))  # pinned
        hidden = weight.sin()
        hidden.new_empty(1 << 33 if step == 9 else 1)  # too much for the GPU
        hidden.sum().backward()
        optimizer.step()


def job():
    """Trains until a file named `stop` appears, beside 8 MiB that no op touches."""
    # Where Yama is on, only a process that says so can be traced by one that is not its ancestor.
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(-1), 0, 0, 0)
    kept = torch.ones(2 * MIB)

    def log(step):
        print("step", step, len(kept), flush=True)
        if os.path.exists("stop"):
            sys.exit()

    train(model(), range(1 << 30), log)


def killed():
    def die(step):
        if step == 2:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)

    train(model(), range(3), die)


# Its first use imports much, which the children can share.
with torch.device("meta"):
    torch.optim.AdamW(model().parameters())
for name in sys.argv[1:]:
    if name in ("job", "killed"):
        globals()[name]()
    elif pid := os.fork():
        os.waitpid(pid, 0)
        with open("pids", "a") as pids:
            print(name, pid, file=pids)
    else:
        try:
            globals()[name]()
        except RuntimeError:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
