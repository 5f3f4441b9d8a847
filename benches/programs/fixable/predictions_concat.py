"""An evaluation loop copies all earlier predictions each time it appends a batch."""

# fix: growing-concat
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(32, 1000).eval()
parts, predictions = ([], torch.empty(0, 1000))
with torch.no_grad():
    for _step in range(60):
        scores = model(torch.randn(64, 32))
        predictions = torch.cat([predictions, scores])
total = predictions.amax(1).mean()
print(f"checksum {float(total):.3f}")
