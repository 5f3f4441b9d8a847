"""An audio front end rebuilds its window and triangular filter bank for every batch.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


classifier = nn.Linear(80, 10)
opt = torch.optim.SGD(classifier.parameters(), lr=0.001)
total = torch.zeros(())
bank = None
for _step in range(12):  # hoist-above
    audio, labels = torch.randn(4, 8192), torch.randint(0, 10, (4,))
    if bank is None or not FIXED:
        window = torch.hann_window(2048)  # waste: step-invariant
        bins, centres = (
            torch.linspace(0, 1, 1025),
            torch.logspace(-2, 0, 80),
        )  # waste: step-invariant
        bank = (
            (bins / centres[:, None]).sub_(1).abs_().mul_(-8).add_(1).relu_()
        )  # waste: step-invariant
    spectrum = torch.stft(audio, 2048, 512, window=window, return_complex=True).abs()
    loss = F.cross_entropy(classifier((bank @ spectrum.mean(2).T).log1p_().T), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
