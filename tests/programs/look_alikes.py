"""Each function does work that a careless detector would call repeated."""

import ctypes

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
x, big = torch.randn(16, 16), torch.randn(512, 512)
fused, frozen, rebound, blocks = (nn.Linear(16, 16) for _ in range(4))
optimizer = torch.optim.AdamW(fused.parameters(), fused=True)
norm = nn.BatchNorm1d(16, affine=False)
array = np.ones((256, 256), dtype=np.float32)
shared = torch.from_numpy(array)


def after_a_fused_update():
    fused(x).sum().backward()
    optimizer.step()


def after_a_backward_pass_with_no_update():
    frozen(x).sum().backward()


def without_and_then_with_gradients(batch):
    with torch.no_grad():
        frozen(batch)
    frozen(batch).sum().backward()


def for_two_leaves(batch):
    for _ in range(2):
        batch.detach().requires_grad_().tanh()


def after_unseen_writes(step):
    array[3, 5] = step
    shared.clamp(max=0.5)
    ctypes.c_float.from_address(big.data_ptr()).value = step
    big.sin()
    rebound.weight.data = torch.randn(16, 16)
    with torch.no_grad():
        rebound(x)


def into_new_memory(batch, step):
    torch.zeros(16, 16).add_(batch)
    x.clone()[0] = batch[0]
    torch.ones(8).numpy()[0] = step
    filled = torch.full((8,), 2.0)
    ctypes.c_float.from_address(filled.data_ptr()).value = step + 3
    filled.exp()


def read_between_writes(batch):
    scale = x.exp()
    batch * scale
    scale.mul_(2)
    batch * scale


def from_a_blank_state(batch):
    state = torch.zeros(16, 16)
    for _ in range(2):
        state = state @ batch + batch


def with_state_or_chance():
    norm(x)
    nn.functional.dropout(x, 0.5)


def with_other_arguments(batch):
    for axis in (0, 1):
        batch.softmax(axis)
    for view in (batch, batch.T):
        view.cumsum(0)
    for number in (0.0, -0.0):
        batch * number


def on_purpose(batch):
    for reentrant in (True, False):
        checkpoint(
            blocks, batch.detach().requires_grad_(), use_reentrant=reentrant
        ).sum().backward()


for step in range(12):
    batch = torch.randn(16, 16)
    after_a_fused_update()
    after_a_backward_pass_with_no_update()
    without_and_then_with_gradients(batch)
    for_two_leaves(batch)
    after_unseen_writes(step)
    into_new_memory(batch, step)
    read_between_writes(batch)
    from_a_blank_state(batch)
    with_state_or_chance()
    with_other_arguments(batch)
    on_purpose(batch)
    x.cos()  # truly repeated
