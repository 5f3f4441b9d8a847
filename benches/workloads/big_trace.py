"""Writes a large trace of torch.profiler's, with shapes and memory, to the file that is named."""

import sys

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

torch.manual_seed(0)
torch.set_num_threads(1)
layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 100))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
x, y = torch.randint(100, (4, 16)), torch.randint(100, (4, 16))


def step():
    optimizer.zero_grad()
    with record_function("forward"):
        loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
    with record_function("backward"):
        loss.backward()
    optimizer.step()
    return loss.item()


for _ in range(3):
    step()
with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as run:
    for index in range(160):
        with record_function(f"ProfilerStep#{index}"):
            step()
run.export_chrome_trace(sys.argv[1])
