"""Trains a compiled model with a graph break. Prints its weights, and how much was compiled."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.first(x).tanh()
        assert hidden.data_ptr() != 0
        return self.second(hidden)


torch.manual_seed(0)
model = Model()
compiled, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.SGD(model.parameters())
for _ in range(6):
    optimizer.zero_grad()
    compiled(torch.randn(4, 8).exp()).sum().backward()
    optimizer.step()
print([parameter.tolist() for parameter in model.parameters()])
print(
    "compiled", dict(torch._dynamo.utils.counters["frames"]), torch._dynamo.utils.counters["stats"]
)
