"""A batched solver allocates an identically sized work area for each matrix of the batch.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

total = torch.zeros(())
if FIXED:
    work = torch.empty(256, 256)
for _step in range(8):
    designs, targets = torch.randn(12, 300, 256), torch.randn(12, 256, 1)
    for design, target in zip(designs, targets, strict=True):
        if not FIXED:
            work = torch.empty(256, 256)  # waste: alloc-in-loop
        torch.mm(design.T, design, out=work)
        work.diagonal().add_(1.0)
        total += torch.cholesky_solve(target, torch.linalg.cholesky(work)).norm()
print(f"checksum {float(total):.3f}")
