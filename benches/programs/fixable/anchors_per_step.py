"""A detector regenerates its anchor grid although the feature-map size never changes."""

# fix: step-invariant
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
SHAPES = torch.tensor([[-1.0, -1, 1, 1], [-2, -1, 2, 1], [-1, -2, 1, 2]])
head = nn.Conv2d(8, 12, 3, padding=1)
opt = torch.optim.SGD(head.parameters(), lr=0.01)
total = torch.zeros(())
anchors = None
for _step in range(12):
    features, boxes = (torch.randn(2, 8, 96, 80), torch.randn(2, 96 * 80 * 3, 4))
    ys, xs = torch.meshgrid(torch.linspace(0, 1, 96), torch.linspace(0, 1, 80), indexing="ij")
    centres = torch.stack([xs, ys, xs, ys], -1).view(-1, 1, 4)
    anchors = (centres + SHAPES).view(-1, 4)
    offsets = head(features).permute(0, 2, 3, 1).reshape(2, -1, 4)
    loss = F.smooth_l1_loss(offsets + anchors, boxes)
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
