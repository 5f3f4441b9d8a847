"""Programs whose steps are hard to find. Each returns its true training and inference steps.

`activities.py SCALE [NAME...]` runs each in a process of its own, and prints what it returns.
"""

import asyncio
import inspect
import itertools
import json
import os
import queue
import sys
import threading
import timeit
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
N = int(sys.argv[1])
model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def batch():
    return torch.randn(4, 16)


def loader(batches):
    return DataLoader(TensorDataset(torch.randn(4 * batches, 16)), batch_size=4)


def learn(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


@torch.no_grad()
def predict(_=None):
    return model(batch()).argmax().item()


def by_data():
    for _ in range(2):
        for _ in range(N):
            model.zero_grad()
            model(batch()).square().mean().backward()
            for p in model.parameters():
                p.data = p.data - 0.01 * p.grad
    return 2 * N, 0


def by_foreach():
    weights = list(model.parameters())
    for _ in range(2):
        for _ in range(N):
            gradients = torch.autograd.grad(model(batch()).square().mean(), weights)
            with torch.no_grad():
                torch._foreach_add_(weights, gradients, alpha=-0.01)
    return 2 * N, 0


def by_new_tensors():
    weight = torch.randn(16, 16, requires_grad=True)
    for _ in range(2):
        for _ in range(N):
            (gradient,) = torch.autograd.grad((batch() @ weight).square().mean(), weight)
            weight = (weight - 0.01 * gradient).detach().requires_grad_()
    return 2 * N, 0


def by_func():
    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).square().mean()

    weights = {name: p.detach() for name, p in model.named_parameters()}
    for _ in range(2):
        for _ in range(N):
            gradients = torch.func.grad(loss)(weights, batch())
            weights = {name: w - 0.01 * gradients[name] for name, w in weights.items()}
    return 2 * N, 0


def by_numpy():
    for _ in range(2):
        for _ in range(N):
            model.zero_grad()
            model(batch()).square().mean().backward()
            for p in model.parameters():
                p.detach().numpy()[...] -= 0.01 * p.grad.numpy()
    return 2 * N, 0


def by_sign():
    for _ in range(2):
        for _ in range(N):
            model.zero_grad()
            model(batch()).square().mean().backward()
            for p in model.parameters():
                p.data = torch.where(p.grad > 0, p.data - 0.001, p.data + 0.001)
    return 2 * N, 0


def by_number():
    weight = torch.tensor(0.0, requires_grad=True)
    for _ in range(2):
        for _ in range(N):
            weight.grad = None
            (weight - 1).square().backward()
            weight.data -= 0.01 * weight.grad.item()
    return 2 * N, 0


def by_closure():
    search = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        search.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    for _ in itertools.repeat(None, N):
        x = batch()
        search.step(closure)
    return N, 0


def attack():
    for _ in range(N):
        x = batch().requires_grad_()
        model(x).sum().backward()
        model(x + 0.1 * x.grad.sign())
    return 0, N


def small_batches():
    step = 0
    while step < N:
        if step % (N // 2) == 0:
            for _ in range(6):
                predict()
        for _ in range(4):
            model(batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
    return 4 * N, 12


def phases():
    loaders = {"train": loader(N), "val": loader(N // 2)}
    for _ in range(2):
        for phase in ("train", "val"):
            for (x,) in loaders[phase]:
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    loss = model(x).square().mean()
                    if phase == "train":
                        loss.backward()
                        optimizer.step()
    return 2 * N, N


def in_a_generator():
    def losses():
        for (x,) in loader(N):
            learn(x)
            yield torch.ones(2)

    for _ in range(2):
        for loss in losses():
            loss.sum().item()
    return 2 * N, 0


def generation():
    @torch.no_grad()
    def generate(x):
        tokens = 0
        while tokens < 5:
            x = model(x)
            tokens += 1

    for prompt in (batch() for _ in range(N)):
        generate(prompt)
    return 0, N


def actor_and_learner():
    results = queue.Queue(4)

    def act():
        for _ in range(2 * N):
            results.put(policy(batch()).detach())

    policy = nn.Linear(16, 16)
    actor = threading.Thread(target=act)
    actor.start()
    for _ in range(N):
        learn(results.get() + results.get())
    actor.join()
    return N, 2 * N


def thread_pool():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(predict, range(4 * N)))
    return 0, 4 * N


def decoding_in_a_pool():
    first_tokens = threading.Barrier(4)

    @torch.no_grad()
    def decode(request):
        model(batch())
        for token in range(3):
            model(batch())
            if request < 4 and token == 0:
                first_tokens.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode, range(N)))
    return 0, 3 * N


def module_in_a_pool():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(model, [batch() for _ in range(2 * N)]))
    return 0, 2 * N


def tasks():
    async def handle():
        x = batch() * 2
        await asyncio.sleep(0)
        y = model(x)
        await asyncio.sleep(0)
        return y.sum().item()

    async def serve():
        await asyncio.gather(*(handle() for _ in range(2 * N)))

    asyncio.run(serve())
    return 0, 2 * N


def tasks_that_await_between_calls():
    async def handle():
        y = model(batch())
        await asyncio.sleep(0)
        return model(y).sum().item()

    async def serve():
        for _ in range(N // 2):
            await asyncio.gather(*(handle() for _ in range(4)))

    asyncio.run(serve())
    return 0, 2 * N


def layers_in_a_handler():
    def handle(_):
        x = batch()
        for layer in model:
            x = layer(x)

    with ThreadPoolExecutor(1) as pool:
        list(pool.map(handle, range(2 * N)))
    return 0, 2 * N


def ordered_layers_in_a_handler():
    """The iterator of an `OrderedDict` keeps no count."""
    layers = OrderedDict(enumerate(model))

    def handle(_):
        x = batch()
        for layer in layers.values():
            x = layer(x)

    with ThreadPoolExecutor(1) as pool:
        list(pool.map(handle, range(2 * N)))
    return 0, 2 * N


def ordered_layers_in_a_while_loop():
    layers, left = OrderedDict(enumerate(model)), 2 * N
    while left:
        x, left = batch(), left - 1
        for layer in layers.values():
            x = layer(x)
    return 0, 2 * N


def timed():
    timeit.timeit(predict, number=2 * N)
    return 0, 2 * N


def mapped():
    list(map(model, [batch() for _ in range(2 * N)]))
    return 0, 2 * N


def run(program):
    if os.fork() == 0:
        print(json.dumps([program.__name__, os.getpid(), *program()]), flush=True)
        os._exit(0)
    os.wait()


functions = list(filter(inspect.isfunction, globals().values()))
programs = functions[functions.index(by_data) : functions.index(run)]
# A loop here would lie around every program.
list(map(run, [globals()[name] for name in sys.argv[2:]] or programs))
