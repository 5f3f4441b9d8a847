"""Each layer zero-fills a new worst-case scratch buffer, overwrites a part of it and drops it.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

weights = [torch.randn(256, 256).div_(16) for _ in range(6)]
total = torch.zeros(())
if FIXED:
    scratch = torch.empty(8192, 256)
for step in range(10):
    x = torch.randn(40 + step, 256)
    for weight in weights:
        if not FIXED:
            scratch = torch.zeros(8192, 256)  # waste: alloc-in-loop
        used = scratch[: len(x)]
        torch.mm(x, weight, out=used)
        x = used.tanh()
    total += x.std()
print(f"checksum {float(total):.3f}")
