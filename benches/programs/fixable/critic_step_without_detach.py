"""The critic's backward pass also computes generator gradients, which are discarded."""

# fix: dead-result
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
gen = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512))
critic = nn.Sequential(nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 1))
opt_g, opt_c = (
    torch.optim.SGD(gen.parameters(), lr=0.01),
    torch.optim.SGD(critic.parameters(), lr=0.01),
)
total = torch.zeros(())
for _step in range(10):
    fake, real = (gen(torch.randn(128, 64)), torch.randn(128, 512))
    critic_loss = F.softplus(critic(fake) - critic(real)).mean()
    opt_c.zero_grad()
    critic_loss.backward()
    opt_c.step()
    opt_g.zero_grad()
    gen_loss = F.softplus(-critic(gen(torch.randn(128, 64)))).mean()
    gen_loss.backward(inputs=list(gen.parameters()))
    opt_g.step()
    opt_g.zero_grad()
    total += gen_loss.detach() + critic_loss.detach()
print(f"checksum {float(total):.3f}")
