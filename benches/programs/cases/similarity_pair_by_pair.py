"""A metric-learning loss fills its similarity table one pair at a time.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(40, 256), nn.ReLU(), nn.Linear(256, 64))
centres = torch.randn(8, 64)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
total = torch.zeros(())
for _step in range(10):
    voices = model(torch.randn(24, 40))
    if FIXED:
        table = F.cosine_similarity(voices[:, None], centres[None], dim=2)
    else:
        cells = []
        for voice in voices:
            for centre in centres:
                cells.append(F.cosine_similarity(voice, centre, dim=0))  # waste: unbatched-loop
        table = torch.stack(cells).view(24, 8)
    loss = F.cross_entropy(table, torch.randint(0, 8, (24,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
