"""Generates for three prompts. The first one's tokens look like steps until the second begins."""

import torch
from torch import nn

embed, decode = nn.Linear(16, 16), nn.Linear(16, 16)
with torch.no_grad():
    for _ in range(3):
        state = embed(torch.randn(4, 16))
        for token in range(4):
            position = torch.linspace(0, token, 16).exp()  # the same for each prompt
            for _ in range(2):
                state = decode(state + position)
        state.sum().item()
