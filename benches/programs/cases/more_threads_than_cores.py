"""Small ops are split over four times as many threads as the process has cores.

Run with --fixed for the mended form; the checksum is the same.
"""

import os
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

threads = 1 if FIXED else 4 * len(os.sched_getaffinity(0))
torch.set_num_threads(threads)  # waste: slow-setting
model = nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 128)).eval()
total = torch.zeros(())
with torch.no_grad():
    for _step in range(100):
        total += model(torch.randn(160, 128)).std()
print(f"checksum {float(total):.3f}")
