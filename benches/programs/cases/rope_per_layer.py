"""Every layer rebuilds the rotary cos/sin tables from the same position ids.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

HALF = 10000.0 ** (-torch.arange(32) / 32)
INV_FREQ = torch.cat([-HALF, HALF])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x, positions, turn):
        if turn is None:
            angles = positions[..., None] * INV_FREQ  # waste: repeated-op
            turn = angles.cos(), angles.sin()  # waste: repeated-op

        def rotate(t):
            return (t * turn[0]).add_(t.roll(32, -1) * turn[1])

        q, k, v = rotate(self.q(x))[:, None], rotate(self.k(x))[:, None], self.v(x)[:, None]
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1)


blocks = nn.ModuleList(Block() for _ in range(6))
opt = torch.optim.SGD(blocks.parameters(), lr=0.01)
total = torch.zeros(())
for _step in range(10):
    x, target = torch.randn(4, 128, 64), torch.randn(4, 128, 64)
    positions = torch.randint(1, 4, (4, 128)).cumsum(1)
    turn = None
    if FIXED:
        angles = positions[..., None] * INV_FREQ
        turn = angles.cos(), angles.sin()
    for block in blocks:  # hoist-above
        x = block(x, positions, turn)
    loss = F.mse_loss(x, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
