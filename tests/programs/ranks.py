"""Jobs of several ranks that are slow, wasteful, stuck or only seem so.

`ranks.py NAME...` forks the ranks of each job, and runs the jobs side by side. A name followed by
`+` runs alone. It prints each job's process ids, and each rank's weights as it ends.
"""

import contextlib
import json
import os
import pdb
import pickle
import subprocess
import sys
import threading
import time
import traceback
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch._C import _distributed_c10d as c10d
from torch.utils.data import DataLoader, Dataset

# Each rank would otherwise import this as it makes its optimiser.
import torch._dynamo  # isort: skip

FOR_EVER = 3600
JOBS = {}


def job(size):
    def register(function):
        JOBS[function.__name__] = function, size
        return function

    return register


def replica(width=8):
    net = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
    model = nn.parallel.DistributedDataParallel(net) if dist.is_initialized() else net
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def loss(model):
    return model(torch.randn(4, next(model.parameters()).shape[1])).square().mean()


def learn(model, optimizer):
    optimizer.zero_grad()
    loss(model).backward()  # the backward pass
    optimizer.step()


def train(steps, before=lambda step: None):
    model, optimizer = replica()
    for step in range(steps):
        before(step)
        learn(model, optimizer)
    return model


def stall(rank, culprit, action):
    return train(9, lambda step: action() if (step, rank) == (5, culprit) else None)


@job(3)
def slow_rank(rank):
    def log(_):
        if rank == 2:
            time.sleep(0.15)  # slow

    return train(16, log)


@job(2)
def taking_turns(rank):
    return train(16, lambda step: time.sleep(0.08 * (step % 2 == rank)))


def accumulate(around_forward=False, around_backward=False, clips=False):
    model, optimizer = replica(64)
    for step in range(16):
        updates = step % 4 == 3
        with model.no_sync() if around_forward and not updates else contextlib.nullcontext():
            value = loss(model)
        with model.no_sync() if around_backward and not updates else contextlib.nullcontext():
            value.backward()  # accumulates
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if updates:
            optimizer.step()
            optimizer.zero_grad()
    return model


@job(2)
def misplaced_no_sync(_):
    return accumulate(around_backward=True)


@job(2)
def with_no_sync(_):
    return accumulate(around_forward=True, around_backward=True)


@job(2)
def clipping(_):
    return accumulate(clips=True)


@job(2)
def twins_by_hand(_):
    models = [replica()[0] for _ in range(2)]
    for _ in range(8):
        for model in models:
            loss(model).backward()
        with torch.no_grad():
            for weight in (each for model in models for each in model.parameters()):
                weight -= 0.1 * weight.grad
                weight.grad = None
    return models[0]


@job(2)
def sharded(rank):
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    model = fully_shard(nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        learn(model, optimizer)
    with contextlib.suppress(RuntimeError, ValueError):
        dist.group.WORLD.allreduce([torch.ones(2), torch.ones(3)])
    (dist.send if rank == 0 else dist.recv)(torch.ones(2), 1 - rank)


@job(3)
def dumps(rank):
    """Each rank writes its flight recorder's dump, while rank 1 is missing from a call."""
    train(2)
    work = dist.all_reduce(torch.ones(4), async_op=True) if rank != 1 else None  # in the dump
    for form, dump in [("pickle", c10d._dump_fr_trace), ("json", c10d._dump_fr_trace_json)]:
        os.makedirs(form, exist_ok=True)
        Path(f"{form}/trace_{rank}").write_bytes(dump())
    while len(os.listdir("json")) < 3:
        time.sleep(0.01)
    (work or dist.all_reduce(torch.ones(4), async_op=True)).wait()


@job(2)
def spins(rank):
    def spin():
        os.nice(19)
        while True:  # spins
            pass

    stall(rank, 1, spin)


@job(4)
def asleep(rank):
    stall(rank, 2, lambda: time.sleep(FOR_EVER))  # asleep


@job(2)
def mismatch(rank):
    train(6 - rank)
    dist.barrier()  # the barrier


@job(2)
def both_receive(rank):
    train(3)
    dist.recv(torch.zeros(1), src=1 - rank)  # receives


@job(3)
def in_a_subgroup(rank):
    pair = dist.new_group([1, 2])
    train(3)
    if rank == 1:
        dist.all_reduce(torch.ones(2), group=pair)
    elif rank == 2:
        threading.Event().wait()  # blocked
    dist.barrier()


@job(2)
def evaluates(rank):
    model = train(4)
    while rank == 0:
        with torch.no_grad():
            loss(model.module)
        time.sleep(0.2)
    dist.barrier()


@job(2)
def saves(rank):
    class Slow:
        def __reduce__(self):
            time.sleep(FOR_EVER)

    stall(rank, 0, lambda: torch.save(Slow(), "slow.pt"))


@job(2)
def at_a_prompt(rank):
    debugger = pdb.Pdb(stdin=os.fdopen(os.pipe()[0]), stdout=sys.stderr, nosigint=True)
    debugger.use_rawinput = False
    stall(rank, 0, debugger.set_trace)


@job(2)
def at_torchs_prompt(rank):
    sys.stdin = os.fdopen(os.pipe()[0])
    os.dup2(sys.stdin.fileno(), 0)
    train(3)
    dist.breakpoint(0)


@job(2)
def stores(rank):
    stall(rank, 0, lambda: pickle.dump(bytes(1 << 20), os.fdopen(os.pipe()[1], "wb")))


@job(2)
def awaits_a_helper(rank):
    def wait():
        helper = subprocess.Popen(["sleep", str(FOR_EVER)])
        while helper.poll() is None:
            time.sleep(0.1)

    stall(rank, 0, wait)


@job(2)
def polls_its_work(rank):
    train(3)
    if rank == 1:
        time.sleep(FOR_EVER)  # never calls
    work = dist.all_reduce(torch.ones(2), async_op=True)
    while not work.is_completed():
        time.sleep(0.1)


@job(2)
def serves(rank):
    model, request = nn.Linear(8, 8), torch.zeros(8)
    for number in range(9):
        if (number, rank) == (5, 0):
            threading.Event().wait()
        dist.broadcast(request, 0)
        model(request)


@job(2)
def recovers(rank):
    def wait():
        while not os.path.exists("go on"):
            time.sleep(0.1)  # polls

    return stall(rank, 1, wait)


@job(1)
def stuck_worker(_):
    class Samples(Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            if index == 7:
                threading.Event().wait()  # in the worker
            return torch.ones(8)

    model, optimizer = replica()
    for _ in DataLoader(Samples(), num_workers=2, multiprocessing_context="fork"):  # the loader
        learn(model, optimizer)


def run(name, rank):
    function, size = JOBS[name]
    torch.set_num_threads(1)
    if size > 1:
        store = f"file://{os.path.abspath(name)}.{os.getppid()}.store"
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    torch.manual_seed(rank)
    model = function(rank)
    weights = model and [each.tolist() for each in model.parameters()]
    os.write(1, f"{name} {rank} ends: {zlib.crc32(str(weights).encode())}\n".encode())
    if size > 1:
        dist.barrier()


def fork(name, rank):
    if pid := os.fork():
        return pid
    try:
        run(name, rank)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"
running = []
for word in sys.argv[1:]:
    name = word.rstrip("+")
    pids = [fork(name, rank) for rank in range(JOBS[name][1])]
    os.write(1, f"{json.dumps([name, pids])}\n".encode())
    running += pids
    while word.endswith("+") and running:
        assert os.waitpid(running.pop(), 0)[1] == 0
sys.exit(any([os.waitpid(pid, 0)[1] for pid in running]))
