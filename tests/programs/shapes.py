"""Programs of several shapes, picked by name. Comments pair each wasteful line with its loop."""

import multiprocessing
import sys

import torch
from torch import nn

torch.manual_seed(0)
model, critic = nn.Linear(16, 16), nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
constant = torch.randn(8, 16)


def pairs():
    """No op runs between two entries into an inner loop, whatever the loops run over."""
    queries, documents = ([torch.randn(8, 16) for _ in range(count)] for count in (6, 3))
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for query in (each for each in queries):  # above: documents
            for document, _ in zip(documents, "abc", strict=True):  # above: queries
                first = model(query)  # waste: queries
                first @ model(document).T  # waste: documents
    with torch.no_grad():
        for query in queries:
            for _ in range(2):
                for _ in range(3):
                    critic(query + torch.randn(8, 16))


def by_hand():
    for _ in range(2):  # above: target
        for _ in range(5):
            target = constant.sin()  # waste: target
            (model(torch.randn(8, 16)) - target).square().mean().backward()
            with torch.no_grad():
                model.weight -= 0.01 * model.weight.grad


def adversarial():
    critics = torch.optim.SGD(critic.parameters(), lr=0.01)
    for _ in range(7):
        for _ in range(3):
            critic(torch.randn(8, 16)).mean().backward()
            critics.step()
        critic(model(torch.randn(8, 16))).mean().backward()
        optimizer.step()


def partly():
    frozen = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)).requires_grad_(False)
    for _ in range(6):  # above: features
        state = constant.cos()  # waste: features
        for _ in range(2):
            state = model(state)
        features = frozen(constant)  # waste: features
        model(features + state).sum().backward()
        optimizer.step()


def validated():
    for _ in range(6):
        batch, loss = torch.randn(8, 16), 0
        for scale in range(4):  # above: output
            loss = loss + model(batch).mul(scale).sum()  # waste: output
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        for _ in range(100):
            model(torch.randn(1, 16))


class Deep(torch.nn.Module):
    def forward(self, x):
        for _ in range(3):
            x = model(x)
        return x


def warmed_up():
    deep = Deep()
    deep(torch.randn(8, 16))
    for _ in range(5):
        deep(torch.randn(8, 16)).sum().item()


def restarted():
    start = {name: value.clone() for name, value in model.state_dict().items()}
    for _ in range(3):
        model.load_state_dict(start)
        for _ in range(2):
            model(torch.randn(8, 16)).sum().backward()
            optimizer.step()


@torch.no_grad()
def normalised():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(16, 16))
    for _ in range(6):  # above: weights
        layer(torch.randn(8, 16)).sum().item()  # waste: weights


def detached_first():
    for _ in range(6):
        batch = torch.randn(8, 16)
        model(batch).detach().sum().item()
        model(batch).sum().backward()
        optimizer.step()


def total(number):
    return (torch.randn(8) * number).sum().item()


def pooled():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(total, range(4))
        for _ in range(5):
            model(torch.randn(8, 16)).sum().backward()
            optimizer.step()


globals()[sys.argv[1]]()
