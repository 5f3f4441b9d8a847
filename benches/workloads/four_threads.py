"""Four threads each run a small model at once, as a server's do. They meet at the probe's lock."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

THREADS, CALLS, WIDTH = 4, 12, 128


def build():
    torch.manual_seed(0)
    blocks = [(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(8)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).eval()
    pool, digest = ThreadPoolExecutor(THREADS), hashlib.sha256()

    @torch.no_grad()
    def serve(batch):
        for _ in range(CALLS):
            batch = model(batch)
        return batch

    def step():
        for result in pool.map(serve, torch.randn(THREADS, 16, WIDTH)):
            digest.update(result.numpy().tobytes())

    return step, lambda: digest.hexdigest()[:16]
