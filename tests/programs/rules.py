"""Loops on real torch that show whether the probe records what each rule needs.

The rules' own logic is tested without torch, in `profiler/analysis/tests/rules`.
Every line of a finding ends in `waste:` and the rule. Any other finding is a false one.
"""

import collections
import io
import json
import pickle
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
STEPS = range(9)
small, wide = nn.Linear(16, 16), nn.Linear(64, 2048)
loops = []


def loop(function):
    loops.append(function)
    return function


def loop_without_gradients(function):
    return loop(torch.no_grad()(function))


def use(*tensors):
    """Runs a model, which makes a pass a step, and reads the tensors."""
    with torch.no_grad():
        return small(torch.randn(2, 16)).sum().item() + sum(each.sum() for each in tensors).item()


@loop_without_gradients
def unread():
    for _ in STEPS:
        hidden = wide(torch.randn(8, 64))
        spare = torch.dropout(hidden, 0.5, True)  # waste: dead-result
        spare.cumsum(1)  # waste: dead-result
        use(hidden)


@loop_without_gradients
def sliced():
    for _ in STEPS:
        logits = wide(torch.randn(2, 16, 64))  # waste: dead-result
        use(logits[:, -1])
        chances = wide(torch.randn(2, 16, 64)).softmax(-1)  # waste: dead-result
        use(chances[torch.randint(2, (2,)), torch.randint(16, (2,))])


@loop_without_gradients
def sliced_but_all_needed():
    for _ in STEPS:
        use(wide(torch.randn(2, 16, 64)).cumsum(1)[:, -1])
        use(*wide(torch.randn(16, 64)).chunk(8, 1))
        use(wide(torch.randn(16, 64)).softmax(-1)[:, 0], wide(torch.randn(16, 64)).softmax(0)[0])


@loop_without_gradients
def read_outside_torch():
    for _ in STEPS:
        wide(torch.randn(2, 64)).tolist()
        wide(torch.randn(2, 64)).numpy()
        np.from_dlpack(wide(torch.randn(2, 64)))
        wide(torch.randn(2, 64)).data_ptr()
        torch.save(wide(torch.randn(2, 64)), io.BytesIO())
        pickle.dumps(wide(torch.randn(2, 64)))
        use(torch.randn(4))


@loop_without_gradients
def run_for_its_writes():
    norm, total, last = nn.BatchNorm1d(64), torch.zeros(8, 2048), None
    for _ in STEPS:
        norm(torch.randn(8, 64))
        total.add_(wide(torch.randn(8, 64)))
        use(torch.randn(4) if last is None else last)
        last = wide(torch.randn(8, 64))


@loop
def discarded_gradients():
    frozen, head = nn.Linear(64, 64), nn.Linear(64, 1)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
    for step in STEPS:
        features = frozen(torch.randn(8, 64))  # waste: dead-result
        scores = head(features)  # waste: dead-result
        (scores + scores.detach()).backward(torch.randn(8, 1))  # waste: dead-result
        optimizer.step()
        optimizer.zero_grad()
        frozen.zero_grad(set_to_none=step < 4)


@loop
def gradients_that_pile_up():
    backbone, head = nn.Linear(64, 64), nn.Linear(64, 1)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
    for _ in STEPS:
        optimizer.zero_grad()
        head(backbone(torch.randn(8, 64))).sum().backward()  # waste: dead-result
        optimizer.step()


@loop
def gradients_for_the_input_alone():
    head = nn.Linear(64, 4)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
    for _ in STEPS:
        x = torch.randn(8, 64, requires_grad=True)
        head(x).sum().backward()  # waste: dead-result
        optimizer.zero_grad()
        head(x.detach() + x.grad).sum().backward()
        optimizer.step()


@loop
def two_optimizers():
    slow, head = nn.Linear(64, 64), nn.Linear(64, 1)
    seldom, often = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (slow, head))
    for step in range(24):
        head(slow(torch.randn(8, 64))).sum().backward()
        often.step()
        often.zero_grad()
        if step % 10 == 9:
            seldom.step()
            seldom.zero_grad()


@loop
def accumulated_gradients():
    head = nn.Linear(64, 1)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
    for step in range(12):
        head(torch.randn(8, 64)).square().mean().backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()


@loop_without_gradients
def attention_weights():
    plain, fused = nn.MultiheadAttention(16, 2), nn.MultiheadAttention(16, 2, batch_first=True)
    fused.eval()
    for _ in STEPS:
        x = torch.randn(8, 8, 16)
        use(plain(x, x, x)[0])  # waste: dead-result
        long = torch.randn(64, 8, 16)
        use(plain(long, long, long, need_weights=False)[0][0])
        use(*plain(x.sin(), x.cos(), x.tan()))
        use(fused(x, x, x)[0])  # waste: dead-result


@loop_without_gradients
def temporaries():
    mean = torch.randn(256, 512)
    for _ in STEPS:
        x, y = torch.randn(256, 512), torch.randn(256, 512)
        mean.copy_(0.75 * mean + 0.25 * x)  # waste: temporaries
        use(mean)
        use(x * y + mean)  # waste: temporaries
        twice = x.sin()
        use(twice + y, twice)
        use(y * y.sigmoid())  # waste: temporaries
        use(x.cos().mul_(y).add_(1), torch.randn(16, 16) * 2 + 1)


@loop
def saved_by_autograd():
    layer = nn.Linear(64, 2048)
    optimizer = torch.optim.Adam(layer.parameters())
    for _ in STEPS:
        layer(torch.randn(64, 64)).tanh().exp().sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@loop_without_gradients
def scratch():
    recent = collections.deque(maxlen=2)
    for _ in STEPS:
        for _ in range(3):
            work = torch.zeros(256, 64)  # waste: alloc-in-loop
            torch.mm(torch.randn(8, 64), torch.randn(64, 64), out=work[:8])
            use(work[:8])
            use(torch.empty(256, 64).normal_())
        parts = [torch.empty(256, 64).copy_(torch.randn(64)) for _ in range(3)]
        use(*parts)
        recent.append(torch.zeros(256, 64).add_(torch.randn(64)))
        use(recent[0])


@loop_without_gradients
def workspaces():
    for _ in STEPS:
        matrices = torch.randn(8, 24, 24)
        use(*[torch.linalg.eigvalsh(matrix) for matrix in matrices])  # waste: alloc-in-loop


@loop_without_gradients
def concatenations():
    everything = torch.empty(0, 2048)
    for _ in STEPS:
        scores = wide(torch.randn(4, 64))
        everything = torch.cat([everything, scores])  # waste: growing-concat
        use(scores)
    use(everything)


@loop_without_gradients
def reads():
    for _ in STEPS:
        rows = wide(torch.randn(7, 64))
        sum(row.norm().item() for row in rows)  # waste: host-sync
        low, high = rows.min().item(), rows.max().item()  # waste: host-sync
        mean, spread = rows.mean().item(), rows.std().item()  # waste: host-sync
        print(low, high, mean, spread, float(rows[0, 1]), rows.sum().item())  # waste: host-sync
        state = torch.randn(2, 16)
        for _ in range(8):
            state = small(state)
            if state.norm().item() < 0:
                break
        token = 0
        for _ in range(8):
            token = small(torch.randn(16) + torch.tensor([token, 1.0]).sum()).argmax().item()


@loop
def kept_graph():
    total, losses = torch.zeros(()), []
    for _ in STEPS:
        loss = wide(torch.randn(16, 64)).tanh().mean()  # waste: memory-growth
        total = total + loss  # waste: memory-growth
        losses.append(loss.item())
    total.item()


@loop
def kept_by_a_hook():
    layer, seen = nn.Linear(64, 2048), []
    layer.register_forward_hook(lambda *call: seen.append(call[2].detach()))  # waste: memory-growth
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for _ in STEPS:
        optimizer.zero_grad()
        layer(torch.randn(32, 64)).sum().backward()  # waste: memory-growth
        optimizer.step()


@loop
def retained_graph():
    cell, state = nn.Linear(64, 64), torch.zeros(256, 64)
    for _ in STEPS:
        state = cell(state + torch.randn(256, 64)).tanh()  # waste: memory-growth
        torch.autograd.grad(state.sum(), cell.weight, retain_graph=True)[0].sum().item()


@loop
def truncated_backpropagation():
    cell, state = nn.Linear(64, 64), torch.zeros(256, 64)
    for step in range(28):
        state = cell(state + torch.randn(256, 64)).tanh()
        if step % 10 == 9:
            state.sum().backward()
            state = state.detach()


@loop_without_gradients
def kept_for_a_reason():
    results = []
    for _ in STEPS:
        results.append(wide(torch.randn(32, 64)))
    use(torch.cat(results))
    saved = [wide(torch.randn(32, 64)) for _ in STEPS]
    torch.save(saved, io.BytesIO())


@loop_without_gradients
def loads():
    for name in ["table", "changing", "records", *STEPS]:
        Path(f"{name}.json").write_text(json.dumps(list(range(20_000))))
    torch.save(torch.randn(64, 64), "weights.pt")
    time.sleep(0.05)
    for step in STEPS:
        json.loads(Path("table.json").read_text())  # waste: repeated-load
        use(torch.load("weights.pt", weights_only=True))  # waste: repeated-load
        json.loads(Path("changing.json").read_text())
        json.loads(Path(f"{step}.json").read_text())
        with open("records.json", "rb") as records:
            records.seek(step * 100)
            records.read(100)
        if step == 4:
            Path("changing.json").write_text(json.dumps(list(range(20_000, 0, -1))))
            time.sleep(0.05)
        use(torch.randn(4))


class Items(torch.utils.data.Dataset):
    def __init__(self, slow):
        self.slow = slow

    def __len__(self):
        return len(STEPS)

    def __getitem__(self, index):
        time.sleep(0.1 if index in self.slow else 0)  # waste: input-wait
        return torch.randn(16)


@loop_without_gradients
def waits():
    for batch in torch.utils.data.DataLoader(Items(slow=STEPS)):  # waste: input-wait
        use(batch)
    for _ in range(3):
        for batch in torch.utils.data.DataLoader(Items(slow=[0]), batch_size=5):
            use(batch)
            time.sleep(0.1)


@loop_without_gradients
def autocast():
    frozen, shared = (nn.Linear(64, 64).requires_grad_(False) for _ in range(2))
    for _ in STEPS:
        with torch.autocast("cpu"):
            result = frozen(torch.randn(8, 64))  # waste: step-invariant
            other = shared(torch.randn(8, 64))
        use(result, other, shared(torch.randn(8, 64)))


def main():
    for _ in range(2):
        use(torch.randn(4))
    # Each has a line of its own, so that no loop is around theirs.
    calls = "\n".join(f"loops[{number}]()" for number in range(len(loops)))
    exec(calls)


main()
