"""A vocoder is served with weight normalisation still attached to frozen weights.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

convs = [
    nn.utils.parametrizations.weight_norm(nn.Conv1d(192, 192, 7, padding=3)).eval()
    for _ in range(4)
]
if FIXED:
    for conv in convs:
        nn.utils.parametrize.remove_parametrizations(conv, "weight")
total = torch.zeros(())
with torch.inference_mode():
    for _step in range(16):  # hoist-above
        chunk = torch.randn(1, 192, 24)
        for conv in convs:
            chunk = conv(chunk)  # waste: step-invariant
            chunk = F.leaky_relu_(chunk)
        total += chunk.std()
print(f"checksum {float(total):.3f}")
