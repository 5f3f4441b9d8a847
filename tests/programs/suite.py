"""A test suite with real waste in one test, and repeats on purpose in others."""

import os
from unittest import mock

import pytest
import torch
from torch import nn


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.query = nn.Linear(128, 128), nn.Linear(128, 128)

    def forward(self, memory, state, length):
        for _ in range(length):
            keys = self.key(memory)  # the keys
            state = self.query((state @ keys.T).softmax(-1) @ keys)
        return state


def decode(length):
    return Decoder()(torch.randn(512, 128), torch.randn(4, 128), length)


def test_deterministic():
    model, batch = classifier().eval(), torch.randn(256, 128)
    assert torch.equal(model(batch), model(batch))


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 32])
def test_shapes(size):
    assert classifier()(torch.randn(size, 128)).shape == (size, 4)


def test_overfits():
    model, batch, labels = classifier(), torch.randn(8, 128), torch.arange(8) % 4
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(30):
        loss = nn.functional.cross_entropy(model(batch), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1


class TestDecoder:
    @pytest.mark.parametrize("length", [8, 16], ids=["<b>&|*::{0}%0A", "long"])
    def test_length(self, length):
        with mock.patch.dict(os.environ, clear=True):
            assert decode(length).shape == (4, 128)
