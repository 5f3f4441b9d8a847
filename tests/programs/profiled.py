"""Records small programs with torch.profiler, as NAME.pt.json and NAME.et.json."""

import time

import numpy as np
import torch
from torch import nn
from torch.profiler import ExecutionTraceObserver, profile, record_function, schedule
from torch.utils.data import DataLoader

STEPS = 8
torch.set_num_threads(1)
key, head, norm = nn.Linear(128, 128), nn.Linear(128, 128), nn.BatchNorm1d(128)
optimizer = torch.optim.SGD([*key.parameters(), *head.parameters()], 0.001)
square, shared = torch.randn(128, 128), np.ones((128, 128), np.float32)


def wasteful():
    memory = torch.randn(256, 128)
    state = torch.ones(256, 128)
    with record_function('a "quoted" \\ name'):
        for _ in range(5):
            keys = key(memory)  # waste
            state = torch.tanh(head(state) + keys)
    state.sum().backward()
    optimizer.step()
    optimizer.zero_grad()


class Bump(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        x.data.numpy()[0] += 1
        return x.sin()


def look_alikes():
    """Each loop's calls have the same tensor ids or the same shapes, and none repeats."""
    x = torch.randn(128, 128)
    for _ in range(4):
        t = torch.rand(128, 128)
        t.sin()
        del t
    for _ in range(4):
        x.add_(1)
        x.cos()
    for i in range(4):
        (x * (i + 2.0)).exp()
        x.clamp(min=1e-8 * (i + 1))
    for _ in range(4):
        nn.functional.dropout(x, 0.5).tanh()
    for _ in range(4):
        shared[0] += 1
        torch.from_numpy(shared).log()
    exposed = torch.randn(128, 128)
    array = exposed.numpy()
    for _ in range(4):
        array += 1
        exposed.erf()
    x @ square, x.t() @ square
    with torch.no_grad():
        key(x)
        for _ in range(4):
            norm(x)
    key(x)
    with torch.autocast("cpu", torch.bfloat16):
        key(x)
    for _ in range(4):
        head(x).sum().backward()
    for _ in range(4):
        leaf = torch.ones(128, 128, requires_grad=True)
        torch.autograd.grad(leaf.sigmoid().sum(), leaf)
    for _ in range(4):
        sparse = torch.randn(128, 128).relu().to_sparse()
        torch.sparse.mm(sparse, square), sparse.to_dense()
    # The file writes each of these bounds as the one before it.
    for bound in (1e-6, 9e-7, 8e-7, 1 - 1e-7, 1 - 2e-7):
        x.clamp(min=bound)
    bumped = torch.randn(128, 128)
    for _ in range(4):
        Bump.apply(bumped)


class Slow:
    def __len__(self):
        return 100

    def __getitem__(self, _):
        time.sleep(0.02)
        return torch.randn(128)


batches, kept = iter(DataLoader(Slow())), []


def starved_and_leaking():
    kept.append(next(batches).expand(1024, 128).sin())


def record(name, step, **options):
    observer = ExecutionTraceObserver().register_callback(f"{name}.et.json")
    with profile(
        schedule=schedule(wait=0, warmup=1, active=STEPS, repeat=1),
        execution_trace_observer=observer,
        on_trace_ready=lambda it: it.export_chrome_trace(f"{name}.pt.json"),
        record_shapes=True,
        **options,
    ) as profiler:
        for _ in range(STEPS + 1):
            step()
            profiler.step()
    observer.unregister_callback()
    return sum(event.name == "aten::linear" for event in profiler.events())


print(record("wasteful", wasteful, with_stack=True))
record("look_alikes", look_alikes, with_stack=True)
record("invariant", lambda: torch.randn(128, 128) + square @ square)
record("starved", starved_and_leaking, profile_memory=True)
