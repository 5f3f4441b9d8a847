"""A decoder that wastes work in two ways. Flags mend it, or make it worse."""

import sys

import torch

FIXED = "--fixed" in sys.argv
LENGTH = 10 if "--longer" in sys.argv else 8
BATCH = 16 if "--wider" in sys.argv else 4
STEPS = 12
SOURCE, WIDTH = 40, 96


def positions():
    return torch.sin(torch.arange(SOURCE * WIDTH) / 7.0).view(SOURCE, WIDTH)  # the positions


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.key = torch.nn.Linear(WIDTH, WIDTH)
        self.cell = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, memory):
        state = memory.mean(1, keepdim=True)
        keys = None
        for _ in range(LENGTH):
            if keys is None or not FIXED:
                keys = self.key(memory)  # the keys
            weights = (state @ keys.transpose(1, 2)).softmax(-1)
            state = self.cell(weights @ memory).tanh()
        if "--twice" in sys.argv:
            state = state + memory.mean(1, keepdim=True)
        return state


torch.manual_seed(0)
model = Decoder()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
table = positions()
for _ in range(STEPS):
    memory = torch.randn(BATCH, SOURCE, WIDTH) + (table if FIXED else positions())
    loss = model(memory).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.6f}")
