"""Trains a small transformer to predict the next byte in lines of Python's own `argparse`."""

import argparse
import inspect

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS, BATCH, CONTEXT, WIDTH, PAD = 20, 8, 256, 64, 0


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        length = tokens.shape[1]
        states = self.tokens(tokens) + self.positions(torch.arange(length))
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        return self.head(self.blocks(states, mask, is_causal=True))


def collate(lines):
    length = CONTEXT
    rows = torch.tensor([list(line) + [PAD] * (length - len(line)) for line in lines])
    return rows[:, :-1], rows[:, 1:]


torch.manual_seed(0)
lines = [line.strip()[:CONTEXT] for line in inspect.getsource(argparse).encode().splitlines()]
lines = [line for line in lines if len(line) > 1][: STEPS * BATCH]
loader = DataLoader(lines, BATCH, shuffle=True, collate_fn=collate)
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for tokens, targets in loader:
    logits = model(tokens)
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
