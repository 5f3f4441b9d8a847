"""One loop for each kind of patch. `tests/snapshots/patchable.txt` is this file with them all."""

import copy
import json
import math
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)
STEPS = range(8)
model, wide = nn.Linear(16, 16).eval(), nn.Linear(16, 2048).eval()


def use(*tensors):
    with torch.no_grad():
        total = model(torch.randn(2, 16)).sum() + sum(each.sum() for each in tensors)
    print(f"{total.item():.3g}")


def statements_with_their_comments():
    for _ in STEPS:
        # The angles, in radians.
        angles = torch.arange(64.0) * math.pi  # of a half turn
        table = torch.zeros(2, 64)
        table[0] = angles.sin()
        use(table * torch.randn(64))


def a_part_of_an_expression(scale):
    for _ in STEPS:
        x = torch.randn(16)
        x = x * scale.exp()
        use(x)


def frozen(memory):
    hidden = model(memory).tanh()
    return hidden.softmax(-1)


def a_call_under_a_context(memory):
    for _ in STEPS:
        with torch.no_grad():
            keys = frozen(memory)
        use(keys @ torch.randn(16))


def only_on_some_passes(bias):
    for step in STEPS:
        if step >= 0:
            use(bias.cos() * torch.randn(16))


def beside_a_rare_change(bank):
    for step in STEPS:
        use(bank[0].sin() * torch.randn(16))
        if step % 50 == 49:
            bank[0].mul_(0.5)


class Ramp:
    def __init__(self):
        self.basis = torch.randn(16, 16)

    def advance(self, step):
        if step > 100:
            self.basis = self.basis * 0.99


def beside_a_schedule(ramp):
    for step in STEPS:
        ramp.advance(step)
        use(torch.randn(16) @ (ramp.basis @ ramp.basis))


def one_expression_twice():
    for _ in STEPS:
        x = torch.randn(4, 16)
        high = torch.matmul(x, x.T).amax()
        low = torch.matmul(x, x.T).amin()
        use(high - low)


def copies():
    for _ in STEPS:
        batch = {"x": torch.randn(4, 16)}
        for number in range(3):
            trial = copy.deepcopy(batch)
            use(trial["x"] * number)


@torch.no_grad()
def unread_and_sliced():
    for _ in STEPS:
        x = torch.randn(2, 16, 16)
        spare = x.cumsum(1)
        spare.exp()
        logits = wide(x)
        use(logits[:, -1, :].softmax(-1), logits[:, -1, :])


def discarded_gradients(settings):
    backbone, head = nn.Linear(16, 16), nn.Linear(16, 1)
    backbone.eval()
    optimizer = torch.optim.SGD([{"params": head.parameters()}], **settings)
    for _ in STEPS:
        optimizer.zero_grad()
        head(backbone(torch.randn(4, 16))).square().mean().backward()
        optimizer.step()
    use(head.weight)


def scores_with_a_graph():
    deep = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.Tanh())])
    for _ in STEPS:
        scores = deep(torch.randn(4096, 16))
        use(scores)


def a_total_that_keeps_its_graphs():
    total = torch.zeros(())
    for _ in range(12):
        loss = wide(torch.randn(64, 16)).tanh().square().mean()
        total += loss
    use(total)


def temporaries(average, decay):
    for _ in STEPS:
        x = torch.randn(512, 512)
        average = decay * average + x * (1 - decay)
        y = torch.tanh((x * 2 + 1) / 3)
        use(average, y)


def a_file_for_each_item(folder):
    for step in STEPS:
        sizes = json.loads((folder / "sizes.json").read_text())
        use(torch.randn(sizes[step]))


Path("sizes.json").write_text(json.dumps(list(range(1, 9999))))
statements_with_their_comments()
a_part_of_an_expression(torch.randn(16))
a_call_under_a_context(torch.randn(4, 16))
only_on_some_passes(torch.randn(16))
beside_a_rare_change([torch.randn(16)])
beside_a_schedule(Ramp())
one_expression_twice()
copies()
unread_and_sliced()
discarded_gradients({"lr": 0.1})
scores_with_a_graph()
a_total_that_keeps_its_graphs()
temporaries(torch.zeros(512, 512), 0.9)
a_file_for_each_item(Path())
