"""Short sentences are padded to the model's limit, not to the longest in the batch.

Run with --fixed for the mended form; the checksum is the same.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

LIMIT = 128
embed, head = nn.Embedding(500, 64, padding_idx=0), nn.Linear(64, 2)
layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
opt = torch.optim.SGD(nn.ModuleList([embed, layer, head]).parameters(), lr=0.05)
total = torch.zeros(())
for _step in range(12):
    sentences = [torch.randint(1, 500, (n,)) for n in torch.randint(6, 20, (16,)).tolist()]
    tokens = nn.utils.rnn.pad_sequence(sentences, batch_first=True)
    if not FIXED:
        tokens = F.pad(tokens, (0, LIMIT - tokens.shape[1]))  # waste: padding
    hidden = layer(embed(tokens), src_key_padding_mask=tokens == 0)  # waste: padding
    loss = F.cross_entropy(head(hidden[:, 0]), torch.randint(0, 2, (16,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
