"""The generator runs on the same noise once for the critic's update and again for its own.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

gen = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 256))
critic = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1))
opt_g, opt_c = (
    torch.optim.SGD(gen.parameters(), lr=0.01),
    torch.optim.SGD(critic.parameters(), lr=0.01),
)
total = torch.zeros(())
for _step in range(10):
    noise, real = torch.randn(128, 64), torch.randn(128, 256)
    fake = gen(noise)
    critic_loss = F.softplus(critic(fake.detach()) - critic(real)).mean()
    opt_c.zero_grad()
    critic_loss.backward()
    opt_c.step()
    if not FIXED:
        fake = gen(noise)  # waste: repeated-op
    gen_loss = F.softplus(-critic(fake)).mean()
    opt_g.zero_grad()
    gen_loss.backward(inputs=list(gen.parameters()))
    opt_g.step()
    total += gen_loss.detach() + critic_loss.detach()
print(f"checksum {float(total):.3f}")
