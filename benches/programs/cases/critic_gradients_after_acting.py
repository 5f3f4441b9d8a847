"""An agent acts, and then learns.

The actor's backward pass also fills the critic's gradients, which are zeroed unread.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

actor = nn.Linear(16, 256)
critic = nn.Sequential(
    nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)
)
actor_opt, critic_opt = (
    torch.optim.SGD(actor.parameters(), lr=0.01),
    torch.optim.SGD(critic.parameters(), lr=0.01),
)
total = 0.0
for _step in range(16):
    for _ in range(1):
        with torch.no_grad():
            total += float(actor(torch.randn(128, 16)).mean())
    for _ in range(1):
        critic_opt.zero_grad()
        critic(torch.randn(128, 256)).square().mean().backward()
        critic_opt.step()
        loss = critic(actor(torch.randn(128, 16))).mean()
        actor_opt.zero_grad()
        loss.backward(inputs=list(actor.parameters()) if FIXED else None)  # waste: dead-result
        actor_opt.step()
print(f"checksum {total:.5f}")
