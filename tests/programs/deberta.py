"""Serves a small DeBERTa until a file called `stop` appears."""

import os
import time

import torch
from transformers import DebertaV2Config, DebertaV2Model

config = DebertaV2Config(
    vocab_size=100,
    hidden_size=256,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    relative_attention=True,
    share_att_key=True,
    position_buckets=256,
    pos_att_type=["c2p", "p2c"],
)
model = DebertaV2Model(config).eval()
print("serving")
deadline = time.monotonic() + 300
with torch.no_grad():
    while not os.path.exists("stop") and time.monotonic() < deadline:
        model(torch.randint(100, (1, 16)))
