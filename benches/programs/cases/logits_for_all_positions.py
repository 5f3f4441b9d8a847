"""The output layer scores every position, but only the last one is read.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

body, head = (
    nn.Sequential(nn.Embedding(4000, 96), nn.Linear(96, 96)).eval(),
    nn.Linear(96, 4000).eval(),
)
total = torch.zeros(())
with torch.no_grad():
    for _step in range(10):
        hidden = body(torch.randint(0, 4000, (2, 128))).cumsum(1)
        if FIXED:  # noqa: SIM108
            last = head(hidden[:, -1])
        else:
            last = head(hidden)[:, -1]  # waste: dead-result
        total += last.std()
print(f"checksum {float(total):.3f}")
