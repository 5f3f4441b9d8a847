"""Uses torch.compile in several ways. Prints its results, its graphs and Inductor's cache keys.

A line that ends with the name of a rule must have a finding of it, and no other line may.
"""

import functools
import glob
import hashlib
import os
import sys

import torch
from torch import nn

assert "torch._dynamo" not in sys.modules
os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache = os.path.abspath("cache")
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "1"
graphs = []


def keeping(graph, _inputs):
    graphs.append(graph.code)
    return graph


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@torch.compile(backend=keeping)
@decorated
def first_of_all(length):
    return torch.arange(length) * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        hidden = nn.functional.dropout(self.first(x).tanh(), 0.1, self.training)
        if hidden.sum() > 1e9:  # graph-break
            hidden = hidden / 2
        return self.second(hidden)


def trains_on_static_shapes():
    model = Model()
    compiled = torch.compile(model, backend="aot_eager", dynamic=False)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(6):  # trains
        optimizer.zero_grad()
        loss = compiled(torch.randn(4 + step // 2, 8)).sum()  # recompile
        loss.backward()
        optimizer.step()
    return model.second.weight


def settles_down():
    """One shape becomes dynamic, and the mode changes."""
    compiled = torch.compile(lambda x: x.sin() + 1, backend=keeping)
    for step in range(8):
        with torch.set_grad_enabled(step % 3 == 0):
            result = compiled(torch.randn(2 + step))
    return result


def reaches_the_limit():
    torch._dynamo.config.cache_size_limit = 3
    compiled = torch.compile(lambda x, label: x * len(label), backend=keeping)
    for step in range(6):
        result = compiled(torch.randn(4), f"private {step}")  # recompile
    return result


@torch.compile(backend=keeping)
def breaks_in_a_loop(x):
    for _ in range(2):
        x = x + 1
        print(end="")  # graph-break
    return x


@torch.compile(backend=keeping)
def breaks_on_purpose(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x + 1


def is_interrupted():
    def backend(_graph, _inputs):
        raise KeyboardInterrupt

    try:
        torch.compile(lambda x: x.cos(), backend=backend)(torch.ones(2))
    except KeyboardInterrupt:
        return torch.ones(2).erfc()


def uses_inductor():
    """A product needs no C++ kernel, which would take long to build."""
    weight = torch.randn(4, 4, requires_grad=True)
    torch.compile(lambda x: x @ weight)(torch.randn(4, 4)).backward(torch.ones(4, 4))
    return weight.grad


results = [first_of_all(3)]
torch.manual_seed(0)
results += [trains_on_static_shapes(), settles_down(), reaches_the_limit()]
results += [breaks_in_a_loop(torch.ones(2)), breaks_on_purpose(torch.ones(2))]
frames = dict(torch._dynamo.utils.counters["frames"])
torch._dynamo.reset()
results += [is_interrupted(), uses_inductor()]
print([result.tolist() for result in results], frames)
print("graphs", len(graphs), hashlib.sha1("".join(graphs).encode()).hexdigest())
keys = [path for kind in ("fxgraph/*", "aotautograd") for path in glob.glob(f"{cache}/{kind}/*")]
print("keys", len(keys), *sorted(map(os.path.basename, keys)))
