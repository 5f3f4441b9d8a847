"""Each new token sends the whole prefix through a causal model again.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 768), nn.GELU(), nn.Linear(768, width))

    def forward(self, x, past):
        q, k, v = self.qkv(x).unsqueeze(1).chunk(3, -1)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=past is None).squeeze(1)
        return x + self.mlp(x), (k, v)


embed, head = nn.Embedding(300, 192), nn.Linear(192, 300)
blocks = nn.ModuleList(Block(192) for _ in range(3))
tokens, cache = torch.randint(0, 300, (2, 48)), [None] * 3
with torch.no_grad():
    for step in range(40):
        x = embed(tokens[:, -1:] if FIXED and step else tokens)  # waste: prefix-recompute
        for depth, block in enumerate(blocks):
            x, kept = block(x, cache[depth])  # waste: prefix-recompute
            cache[depth] = kept if FIXED else None
        tokens = torch.cat([tokens, head(x[:, -1]).argmax(1, keepdim=True)], 1)
print(f"checksum {float(tokens.float().mean()):.3f}")
