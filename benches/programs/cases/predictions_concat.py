"""An evaluation loop copies all earlier predictions each time it appends a batch.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

model = nn.Linear(32, 1000).eval()
parts, predictions = [], torch.empty(0, 1000)
with torch.no_grad():
    for _step in range(60):
        scores = model(torch.randn(64, 32))
        if FIXED:
            parts.append(scores)
        else:
            predictions = torch.cat([predictions, scores])  # waste: growing-concat
if FIXED:
    predictions = torch.cat(parts)
total = predictions.amax(1).mean()
print(f"checksum {float(total):.3f}")
