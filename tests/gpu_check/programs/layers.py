"""A small language model, and a step of training."""

import torch
import torch.nn.functional as F
from common import DEVICE
from torch import Tensor, nn

WORDS, HEAD = 1024, 64


def perceptron(width: int) -> nn.Module:
    up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    return nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.perceptron = nn.Linear(width, width), perceptron(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


def language_model(width: int, depth: int) -> nn.Module:
    blocks = (Block(width) for _ in range(depth))
    return nn.Sequential(nn.Embedding(WORDS, width), *blocks, nn.Linear(width, WORDS)).to(DEVICE)


def words(batch: int, length: int) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(WORDS, (batch, length + 1), device=DEVICE)
    return tokens[:, :-1], tokens[:, 1:]


def descend(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    optimizer.zero_grad()
    # A graph's capture forbids the cache.
    with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
        loss = F.cross_entropy(model(x).flatten(0, -2), y.flatten())
    loss.backward()
    optimizer.step()
    return loss.detach()
