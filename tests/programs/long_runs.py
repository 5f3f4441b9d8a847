"""Runs that are too long to keep whole: by their workers, or because their start is cut off."""

import collections
import json
import sys
import time
from pathlib import Path

import torch

EPOCHS = 140
model = torch.nn.Linear(256, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)


def train(batch):
    optimizer.zero_grad()
    result = model(batch)
    result.mean().backward()
    optimizer.step()
    return result.detach()


class Samples(torch.utils.data.Dataset):
    epoch = 0

    def __len__(self):
        return 1

    def __getitem__(self, index):
        sample = torch.randn(256) * json.loads(Path("gains.json").read_text())[index]
        if self.epoch == EPOCHS // 2:
            return torch.stack([sample.cos() for _ in range(4)]).sum(0)  # in one worker
        return sample.erf()


def workers():
    Path("gains.json").write_text(json.dumps([1.5] * 1000))
    time.sleep(0.05)
    samples = Samples()
    loader = torch.utils.data.DataLoader(samples, num_workers=1, multiprocessing_context="fork")
    for epoch in range(EPOCHS):
        samples.epoch = epoch
        for batch in loader:
            train(batch)


def keeping(most):
    results = collections.deque(maxlen=most)
    for _ in range(40):
        results.append(train(torch.randn(256, 256)))


if sys.argv[1] == "workers":
    workers()
else:
    keeping(int(sys.argv[1]))
