"""The output layer scores every position, but only the last one is read."""

# fix: dead-result
import torch
from torch import nn

torch.manual_seed(0)
body, head = (
    nn.Sequential(nn.Embedding(4000, 96), nn.Linear(96, 96)).eval(),
    nn.Linear(96, 4000).eval(),
)
total = torch.zeros(())
with torch.no_grad():
    for _step in range(10):
        hidden = body(torch.randint(0, 4000, (2, 128))).cumsum(1)
        last = head(hidden)[:, -1]
        total += last.std()
print(f"checksum {float(total):.3f}")
