"""Trains for two epochs of four batches, which a worker prepares wastefully."""

import json
import sys
import time
from pathlib import Path

import torch

SILENCE = torch.zeros(64)  # A spawned worker runs this before it is one.


class Clips(torch.utils.data.Dataset):
    gains = None

    def __len__(self):
        return 16

    def warm_up(self):
        self.gains = json.loads(Path("gains.json").read_text())

    def __getitem__(self, index):
        if self.gains is None:
            self.warm_up()
        return torch.randn(64) * self.gains[index] * torch.hann_window(64)


def main():
    Path("gains.json").write_text(json.dumps([1.5] * 1000))
    time.sleep(0.05)
    if sys.argv[1] == "fork":
        Clips().warm_up()
    offsets = []
    for _ in range(5):
        offsets.append(torch.randn(64).abs())
    model = torch.nn.Linear(64, 1)
    optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
    loader = torch.utils.data.DataLoader(
        Clips(), batch_size=4, num_workers=1, multiprocessing_context=sys.argv[1]
    )
    for _ in range(2):
        for batch in loader:
            model(batch).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


if __name__ == "__main__":
    main()
