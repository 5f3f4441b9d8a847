"""One rank of a data-parallel job. Prints its weights."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
count = torch.ones(8)
for _ in range(6):
    dist.all_reduce(count)
    table = torch.linspace(0, 1, 8).exp()  # the table
    optimizer.zero_grad()
    model(torch.randn(4, 8) * table / count.sqrt()).square().mean().backward()
    optimizer.step()
if dist.get_rank() == 0:
    print([parameter.tolist() for parameter in model.parameters()])
dist.destroy_process_group()
