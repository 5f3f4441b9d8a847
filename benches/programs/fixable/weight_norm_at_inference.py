"""A vocoder is served with weight normalisation still attached to frozen weights."""

# fix: step-invariant
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
convs = [
    nn.utils.parametrizations.weight_norm(nn.Conv1d(192, 192, 7, padding=3)).eval()
    for _ in range(4)
]
total = torch.zeros(())
with torch.inference_mode():
    for _step in range(16):
        chunk = torch.randn(1, 192, 24)
        for conv in convs:
            chunk = conv(chunk)
            chunk = F.leaky_relu_(chunk)
        total += chunk.std()
print(f"checksum {float(total):.3f}")
