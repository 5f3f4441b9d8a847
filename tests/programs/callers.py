"""Lines that are waste for one caller and needed by another, and uses that no op shows.

A comment marks each line that a finding must name. No finding may name another.
"""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad

torch.manual_seed(0)
torch.set_num_threads(1)
table, weights, default = (torch.randn(64, 64) for _ in range(3))
large = torch.randn(512, 512)


def scores(x):
    logits = x @ weights
    return logits.amax(), logits.exp()


def one_caller_drops_a_result(x):
    best, _ = scores(x)  # waste: dead-result
    other, odds = scores(x + 1)
    return best + other + odds.sum()


def spread(x):
    return x.std(0), x.sum()


def only_the_end_reads_a_result(x):
    return spread(x)[1]  # waste: dead-result


def project(x):
    return x @ weights.T


def one_caller_repeats(x):
    fixed = project(table)  # waste: step-invariant
    return (fixed * project(x)).sum()


def mask():
    return table.triu()  # waste: step-invariant


def both_callers_repeat(x):
    return (x * mask()).sum() + (x + mask()).sum()


def fresh():
    return table.tril()


def callers_write_into_a_result(x):
    first = fresh()  # waste: step-invariant
    first.fill_diagonal_(1)  # waste: step-invariant
    second = fresh()
    second[0] = x[0]
    return (first * second).sum()


def causal():
    return torch.ones(64, 65).tril()


def one_caller_writes_into_a_chain_s_end(x):
    kept = causal()  # waste: step-invariant
    changed = causal()
    changed[0, 1:] = x[0]
    return (kept * changed).sum()


def one_of_many_calls_is_written(x):
    total = 0
    for index in range(5):
        state = default.clone()
        if index == 4:
            state += x
        total = total + (state * torch.randn(64)).sum()
    return total


def damp(x):
    return x.sigmoid()


def one_caller_cannot_spare_its_input():
    kept = torch.randn(512, 512)
    return damp(torch.randn(512, 512).abs()).sum() + damp(kept).sum() + kept.sum()


def buffer(rows):
    return torch.empty(rows, 64)


def callers_want_different_buffers(x):
    total = 0
    for _ in range(2):
        total += torch.mm(x, torch.randn(64, 64), out=buffer(64)).sum()
        total += torch.mm(x[:32], torch.randn(64, 64), out=buffer(32)).sum()
    return total


def only_a_size_or_an_error_is_read(x, step):
    count = len(x.round().unique()) + x[x > 0].shape[0] + len(torch.where(x > 1)[0])
    torch.linalg.cholesky(x @ x.T + (x[0].abs() + step + 1).diag())
    rows = torch.randint(0, 64, (8,))
    with contextlib.suppress(IndexError):
        x.index_select(0, rows)
    return count


def tangents_differ(x):
    total = 0
    for direction in torch.randn(3, 64, 64):
        with forward_ad.dual_level():
            y = (weights @ forward_ad.make_dual(x, direction)).tanh()
            total = total + forward_ad.unpack_dual(y).tangent.sum()
    return total


applied, poked = torch.zeros(128, 128), torch.zeros(128, 129)


def written_late_and_unseen(step):
    applied[0, :2].apply_(lambda value: value + (step > 5))
    poked.untyped_storage()[3] = 60 if step == 6 else 0
    return applied.exp().sum() + poked.exp().sum()


def train(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def shared_lines():
    for step in range(8):
        x = torch.randn(64, 64)
        total = one_caller_drops_a_result(x) + only_the_end_reads_a_result(x)
        total += one_caller_repeats(x) + both_callers_repeat(x)
        total += callers_write_into_a_result(x) + one_of_many_calls_is_written(x)
        total += one_caller_writes_into_a_chain_s_end(x)
        total += one_caller_cannot_spare_its_input() + callers_want_different_buffers(x)
        total.item() + only_a_size_or_an_error_is_read(x, step)
    print(spread(large)[0].tolist()[0])


def unseen_code():
    for step in range(8):
        (tangents_differ(torch.randn(64, 64)) + written_late_and_unseen(step)).item()


def reduced():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(8):
        train(model, optimizer, torch.randn(16, 64))
    dist.destroy_process_group()


def long_kernel():
    """One op takes and frees thousands of blocks."""
    recurrent = nn.GRU(64, 64)
    optimizer = torch.optim.SGD(recurrent.parameters(), 0.01)
    for _ in range(10):
        train(lambda x: recurrent(x)[0], optimizer, torch.randn(96, 16, 64))


def in_a_child(part):
    if not os.fork():
        part()
        os._exit(0)
    assert os.wait()[1] == 0


in_a_child(shared_lines)
in_a_child(unseen_code)
in_a_child(reduced)
in_a_child(long_kernel)
