"""Each layer zero-fills a new worst-case scratch buffer, overwrites a part of it and drops it."""

# fix: alloc-in-loop
import torch

torch.manual_seed(0)
weights = [torch.randn(256, 256).div_(16) for _ in range(6)]
total = torch.zeros(())
for step in range(10):
    x = torch.randn(40 + step, 256)
    for weight in weights:
        scratch = torch.zeros(8192, 256)
        used = scratch[: len(x)]
        torch.mm(x, weight, out=used)
        x = used.tanh()
    total += x.std()
print(f"checksum {float(total):.3f}")
