"""A replay buffer's sample goes to torch as a list of arrays, with no DataLoader involved.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

rng = np.random.default_rng(0)
memory = list(rng.standard_normal((1000, 1024), dtype=np.float32))
critic = nn.Sequential(nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 1))
opt = torch.optim.SGD(critic.parameters(), lr=0.01)
total = torch.zeros(())
for _step in range(24):
    picked = [memory[i] for i in rng.integers(0, 1000, 64)]
    states = torch.as_tensor(np.stack(picked) if FIXED else picked)  # waste: python-time
    loss = F.mse_loss(critic(states), states[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
