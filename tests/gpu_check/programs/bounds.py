"""Loops whose bound or waits are known. The stand-in can run them.

bounds.py device|launch|input|hidden-input|waits
"""

import statistics
import sys
import time

import torch
from common import DEVICE, IS_CARD, finish
from torch.utils.data import DataLoader, Dataset

# One pass over so many values takes an H100, or the stand-in, about a millisecond.
LARGE = 1 << (28 if IS_CARD else 19)
# The values in a pass, the passes in a step, and the seconds that loading takes.
LOOPS = {
    "device": (LARGE, 60, 0),
    "launch": (64, 400, 0),
    "input": (64, 4, 0.03),
    "hidden-input": (LARGE, 60, 0.008),
}


class Numbers(Dataset):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return 50

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.seconds:
            time.sleep(self.seconds)
        return torch.full((1,), float(index))


def train(size: int, passes: int, seconds: float) -> None:
    """The upload waits for the last step's kernels, so the next batch loads while they run."""
    values = torch.ones(size, device=DEVICE)
    weight = torch.ones(64, device=DEVICE, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-3, foreach=False)
    for batch in DataLoader(Numbers(seconds), batch_size=None):
        x = batch.to(DEVICE)
        for _ in range(passes):
            values.cos_()
        loss = (weight * x * values[:64]).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    finish()


def waits() -> None:
    """Each call waits for the same amount of queued work, and is timed here too."""
    values, host = torch.ones(LARGE, device=DEVICE), torch.ones(4)
    weight = torch.ones(64, device=DEVICE, requires_grad=True)
    few, mask = values[:64], values[:64] > 0
    calls = [few[0].item, few.cpu, few.tolist, lambda: host.to(DEVICE)]
    if IS_CARD:
        calls += [few.nonzero, few.unique, lambda: few[mask], lambda: few.masked_select(mask)]
    optimizer, waited = torch.optim.SGD([weight], lr=1e-3, foreach=False), []
    for _ in range(8):
        waited.append(0)
        for call in calls:
            for _ in range(20):
                values.cos_()
            started = time.perf_counter_ns()
            call()
            waited[-1] += time.perf_counter_ns() - started
        optimizer.zero_grad()
        (weight * few).sum().backward()
        optimizer.step()
    finish(waits=len(calls), wait_ns=statistics.median(waited))


if __name__ == "__main__":
    waits() if sys.argv[1] == "waits" else train(*LOOPS[sys.argv[1]])
