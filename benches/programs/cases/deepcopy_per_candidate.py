"""A ranking loop deep-copies a whole batch for each candidate, only to replace one field.

Run with --fixed for the mended form; the checksum is the same.
"""

import copy
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

scorer = nn.Bilinear(16, 16, 1).eval()
total = torch.zeros(())
with torch.no_grad():
    for _step in range(10):
        batch = {"user": torch.randn(32, 16), "history": torch.randn(32, 512, 64), "item": None}
        for item in torch.randn(20, 32, 16):
            trial = dict(batch) if FIXED else copy.deepcopy(batch)  # waste: repeated-op
            trial["item"] = item
            total += scorer(trial["user"] + trial["history"][:, -1, :16], trial["item"]).mean()
print(f"checksum {float(total):.3f}")
