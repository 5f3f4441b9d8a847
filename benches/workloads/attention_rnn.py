"""Train a tiny attention RNN. Thousands of small ops a step: dispatch cost dominates."""

import hashlib

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, HIDDEN, BATCH, LENGTH = 32, 32, 8, 24


class AttentionRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.key = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.query = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.score = nn.Linear(HIDDEN, 1, bias=False)
        self.cell = nn.GRUCell(2 * HIDDEN, HIDDEN)
        self.head = nn.Linear(HIDDEN, VOCAB)

    def forward(self, source, target):
        memory = self.embed(source)
        keys = self.key(memory)
        state = memory.mean(1)
        token = torch.zeros(BATCH, dtype=torch.long)
        loss = 0.0
        for t in range(LENGTH):
            energy = torch.tanh(keys + self.query(state).unsqueeze(1))
            weights = self.score(energy).softmax(1)
            context = (weights * memory).sum(1)
            state = self.cell(torch.cat([self.embed(token), context], 1), state)
            token = target[:, t]
            loss = loss + F.cross_entropy(self.head(state), token)
        return loss / LENGTH


def build():
    torch.manual_seed(0)
    model = AttentionRNN()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def step():
        source = torch.randint(VOCAB, (BATCH, LENGTH))
        loss = model(source, source.flip(1))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    def checksum():
        digest = hashlib.sha256()
        for parameter in model.parameters():
            digest.update(parameter.detach().numpy().tobytes())
        return digest.hexdigest()[:16]

    return step, checksum
