"""Workers are restarted each epoch, so each one warms up its lookup table again.

Run with --fixed for the mended form; the checksum is the same.
"""

import os
import pickle
import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Codes(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.table = path, None

    def warm_up(self):
        with open(self.path, "rb") as handle:  # waste: repeated-load
            self.table = pickle.load(handle)  # waste: repeated-load

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if self.table is None:
            self.warm_up()
        return torch.tensor(self.table[f"code{index * 251}"]), index % 3


if __name__ == "__main__":
    model = nn.Linear(4, 3)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    total = torch.zeros(())
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "table.pkl")
        with open(path, "wb") as handle:
            pickle.dump(
                {f"code{i}": [i / 8e3, i % 7 / 7, i % 5 / 5, 1.0] for i in range(8000)}, handle
            )
        codes = Codes(path)
        if FIXED:
            codes.warm_up()
        loader = torch.utils.data.DataLoader(
            codes, batch_size=8, num_workers=2, persistent_workers=FIXED
        )
        for _epoch in range(3):
            for x, labels in loader:
                loss = F.cross_entropy(model(x), labels)
                opt.zero_grad()
                loss.backward()
                opt.step()
                total += loss.detach()
    print(f"checksum {float(total):.3f}")
