"""Has more steps, wasteful lines and call stacks than a page shows, and a loss that ends as NaN."""

import torch

STEPS, LINES = 1100, 400

scope = {}
waste = "    (x @ x).sum().item()\n" * 2
exec("".join(f"def waste{number}(x):\n{waste}" for number in range(LINES)), scope)

weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.001)
for step in range(STEPS):
    if step in (2, 3, 4):
        for number in range(LINES):
            scope[f"waste{number}"](torch.randn(8, 8))
    optimizer.zero_grad()
    target = torch.randn(4) if step < STEPS - 5 else torch.full((4,), torch.nan)
    (weight - target).square().mean().backward()
    optimizer.step()
