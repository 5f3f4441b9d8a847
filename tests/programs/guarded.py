"""Changes what a cached expression reads in every way, and checks that no result is stale."""

import numpy as np
import torch
from invariant_cache import cached
from torch import nn

layer, x, runs = nn.Linear(4, 4).eval(), torch.randn(2, 4), []
shared = np.ones(4, np.float32)
scale = nn.Parameter(torch.from_numpy(shared), requires_grad=False)


def compute():
    runs.append(None)
    return layer(x) * scale


def check(what, computes):
    before = len(runs)
    result = cached(compute, layer, x, scale)
    assert len(runs) - before == computes, what
    assert torch.equal(result, compute()), what
    if not result.requires_grad:
        result.zero_()


def fused_step():
    layer.bias.grad = torch.ones(4)
    torch.optim.AdamW([layer.bias], fused=True).step()


CHANGES = {
    "in place": lambda: layer.weight.mul_(2),
    "through data": lambda: layer.weight.data.add_(1),
    "rebinding data": lambda: setattr(layer.weight, "data", torch.randn(4, 4)),
    "a fused optimiser": fused_step,
    "the storage": lambda: layer.bias.untyped_storage().fill_(0),
    "an array from before": lambda: shared.fill(3),
    "an array from now": lambda: layer.weight.detach().numpy().fill(2),
    "an input": lambda: x.add_(1),
    "another layer": lambda: setattr(layer, "bias", nn.Parameter(torch.ones(4))),
}
with torch.no_grad():
    check("the first call", 1)
    for name, change in CHANGES.items():
        check(f"before {name}", 0)
        change()
        check(name, 1)
    with torch.autocast("cpu"):
        check("autocast", 1)
    layer.train()
    check("training mode", 1)
    layer.eval()
check("gradients", 1)
print("no result was stale")
