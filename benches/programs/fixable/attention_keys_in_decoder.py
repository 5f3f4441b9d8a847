"""An additive-attention decoder projects the encoder states again for every output token."""

# fix: repeated-op
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Decoder(nn.Module):
    def __init__(self, d=128):
        super().__init__()
        self.key, self.query, self.score = (nn.Linear(d, d), nn.Linear(d, d), nn.Linear(d, 1))
        self.cell = nn.Linear(2 * d, d)

    def forward(self, memory, state, length):
        states = []
        for _ in range(length):
            keys = self.key(memory)
            weights = self.score((keys + self.query(state)[:, None]).tanh_()).softmax(1)
            context = torch.bmm(weights.transpose(1, 2), memory).squeeze(1)
            state = self.cell(torch.cat([state, context], 1)).tanh_()
            states.append(state)
        return torch.stack(states, 1)


decoder = Decoder()
opt = torch.optim.SGD(decoder.parameters(), lr=0.1)
total = torch.zeros(())
for _step in range(10):
    memory, state, target = (torch.randn(8, 60, 128), torch.randn(8, 128), torch.randn(8, 12, 128))
    loss = F.mse_loss(decoder(memory, state, 12), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.detach()
print(f"checksum {float(total):.3f}")
