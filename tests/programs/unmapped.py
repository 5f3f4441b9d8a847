"""Has tensors on memory that is mostly gone, and runs only ops that read what is left."""

import mmap
import tempfile

import torch

with tempfile.TemporaryFile() as file:
    file.truncate(1 << 20)
    cut = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
    whole = torch.frombuffer(bytearray(4096), dtype=torch.float32)
    file.truncate(4096)
    rows = torch.arange(8)
    for _ in range(6):
        cut[rows]
        torch.ones_like(cut[-1])
        whole.exp()  # confirmed
print("ok")
