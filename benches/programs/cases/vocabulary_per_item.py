"""A dataset parses its vocabulary file again for every sample.

Run with --fixed for the mended form; the checksum is the same.
"""

import json
import os
import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Sentences(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.vocabulary = path, None

    def __len__(self):
        return 80

    def __getitem__(self, index):
        if self.vocabulary is None or not FIXED:
            with open(self.path) as handle:  # waste: repeated-load
                self.vocabulary = json.load(handle)  # waste: repeated-load
        words = [f"word{(index * 131 + j * 17) % 20000}" for j in range(12)]
        return torch.tensor([self.vocabulary[w] for w in words]), index % 7


model = nn.Sequential(nn.EmbeddingBag(20000, 8), nn.Linear(8, 7))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
total = torch.zeros(())
with tempfile.TemporaryDirectory() as folder:
    path = os.path.join(folder, "vocabulary.json")
    with open(path, "w") as handle:
        json.dump({f"word{i}": i for i in range(20000)}, handle)
    for _step, (tokens, labels) in enumerate(
        torch.utils.data.DataLoader(Sentences(path), batch_size=8)
    ):
        loss = F.cross_entropy(model(tokens), labels)
        opt.zero_grad()
        loss.backward()
        opt.step()
        total += loss.detach()
print(f"checksum {float(total):.3f}")
