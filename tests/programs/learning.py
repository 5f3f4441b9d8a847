"""Training that is silently wrong, and training that only looks so. A comment names each fault."""

import copy
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils import data

torch.manual_seed(0)


def network(outputs=4):
    layers = [nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(32, outputs))


def loss_of(model):
    return F.cross_entropy(model(torch.randn(8, 16)), torch.randint(0, 4, (8,)))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def head_left_out():
    classifier = network(10)
    optimizer = torch.optim.SGD(classifier.parameters(), lr=0.1)
    classifier[4] = nn.Linear(32, 4)
    for _ in range(8):
        classifier.zero_grad()
        loss_of(classifier).backward()
        optimizer.step()  # untrained-parameter: no optimiser updates `classifier.4`


def nothing_is_trained():
    original = network()
    optimizer = torch.optim.SGD(original.parameters(), lr=0.1)
    replica = copy.deepcopy(original)
    for _ in range(10):
        replica.zero_grad()
        loss_of(replica).backward()
        optimizer.step()  # untrained-parameter: no optimiser updates `replica`


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = [nn.Linear(16, 16)], nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.hidden[0](x))


def layers_in_a_list():
    listed = Listed()
    optimizer = torch.optim.SGD(listed.parameters(), lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        loss_of(listed).backward()
        optimizer.step()  # untrained-parameter: no optimiser updates `listed.hidden`


def cleared_too_early():
    hasty = network()
    optimizer = torch.optim.SGD(hasty.parameters(), lr=0.1)
    for _ in range(6):
        loss_of(hasty).backward()
        optimizer.zero_grad()
        optimizer.step()  # untrained-parameter: the update of `hasty` has no gradient


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
        self.head = nn.Linear(16, 1)
        self.head(torch.zeros(2, 16))

    def forward(self, x):
        return self.head(self.layer(x))


def one_class():
    whole = nn.Sequential(Body())
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.1)
    for _ in range(8):
        optimizer.zero_grad()
        F.cross_entropy(whole(torch.randn(8, 16)), torch.zeros(8).long()).backward()
        optimizer.step()  # untrained-parameter: every gradient of `whole` is zero


def graph_cut():
    encoder, head = nn.Linear(16, 16), nn.Linear(16, 4)
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
    for _ in range(8):
        features = encoder(torch.randn(8, 16)).relu()
        features = features.detach()  # untrained-parameter: no gradient reaches `encoder`
        update(optimizer, head(features).square().mean())


def never_cleared():
    hoarder = network()
    optimizer = torch.optim.AdamW(hoarder.parameters(), foreach=True)
    for _ in range(6):
        loss_of(hoarder).backward()
        nn.utils.clip_grad_norm_(hoarder.parameters(), 1.0)
        optimizer.step()  # stale-gradient: the gradients of `hoarder` are not


def never_cleared_by_hand():
    weight = torch.randn(16, requires_grad=True)
    for _ in range(6):
        (torch.randn(8, 16) @ weight).square().mean().backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad  # stale-gradient: are not cleared


def suspect_losses():
    scorer, sorter = network(1), nn.Sequential(nn.Linear(16, 4), nn.Softmax(1))
    optimizer = torch.optim.SGD([*scorer.parameters(), *sorter.parameters()], lr=0.01)
    for _ in range(4):
        x, labels = torch.randn(8, 16), torch.randint(0, 4, (8,))
        first = F.mse_loss(scorer(x), x[:, 0])  # suspect-loss: a column [8, 1] and a vector [8]
        second = F.cross_entropy(sorter(x), labels)  # suspect-loss: the result of `softmax`
        target = x[:, 1] + 0.9 * scorer(x + 1).detach()  # suspect-loss: a column [8, 1]
        update(optimizer, first + second + F.smooth_l1_loss(scorer(x + 2), target))


def modes():
    frozen, leaky = network(), network()
    optimizer = torch.optim.SGD([*frozen.parameters(), *leaky.parameters()], lr=0.01)
    for _ in range(2):
        for _ in range(6):
            x = torch.randn(8, 16)
            y = frozen(x)  # wrong-mode: `frozen` is trained in evaluation mode
            update(optimizer, (y + leaky(x)).square().mean())
        frozen.eval()
        with torch.no_grad():
            for _ in range(4):
                print(leaky(torch.randn(8, 16)).sum().item())  # wrong-mode: statistics of `leaky`


class Stream(data.IterableDataset):
    def __init__(self, is_sharded):
        self.rows, self.is_sharded = torch.randn(64, 16), is_sharded

    def __iter__(self):
        return iter(self.rows[data.get_worker_info().id :: 2] if self.is_sharded else self.rows)


def workers():
    for x in data.DataLoader(Stream(False), 8, num_workers=2):  # duplicate-data: 2 workers
        print(x.sum().item())
    for x in data.DataLoader(Stream(True), 8, num_workers=2):
        print(x.sum().item())


def runs_away():
    """It begins long after the first window of a sampled recording, and ends in a NaN."""
    blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
    optimizer = torch.optim.SGD([{"params": block.parameters()} for block in blocks], lr=0.01)
    for step in range(1560):
        optimizer.param_groups[2]["lr"] = 0.01 * 1.3 ** max(step - 1500, 0)
        x = hidden = torch.randn(8, 16)
        for block in blocks:
            hidden = hidden + block(hidden) / 4
        optimizer.zero_grad()
        F.mse_loss(hidden, x.roll(1, 1)).backward()  # nan-origin: the loss is
        optimizer.step()  # gradient-explosion: first in `blocks.2`


def adversaries():
    generator, critic = nn.Linear(4, 16), network(1)
    of_generator, of_critic = (torch.optim.Adam(it.parameters()) for it in (generator, critic))
    for step in range(20):
        fake = generator(torch.randn(8, 4))
        update(of_critic, critic(fake.detach()).mean() - critic(torch.randn(8, 16)).mean())
        if step % 5 == 4:
            update(of_generator, -critic(fake).mean())


def scaled_with_a_teacher():
    student, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**40)
    teacher = copy.deepcopy(student)
    optimizer = torch.optim.Adam(student.parameters(), fused=True)
    for step in range(80):
        x = torch.randn(8, 16)
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(student(x), teacher(x))
        scaler.scale(loss).backward()
        if step % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
            for mean, each in zip(teacher.parameters(), student.parameters(), strict=True):
                mean.data.lerp_(each.data, 0.1)


def master_weights():
    narrow = nn.Linear(16, 4).bfloat16()
    masters = [each.detach().float().requires_grad_() for each in narrow.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    for _ in range(10):
        narrow.zero_grad()
        narrow(torch.randn(8, 16).bfloat16()).square().mean().backward()
        for master, each in zip(masters, narrow.parameters(), strict=True):
            master.grad = each.grad.float()
        optimizer.step()
        for master, each in zip(masters, narrow.parameters(), strict=True):
            each.data.copy_(master)


def experts_over_a_frozen_body():
    body, unused = network(16).requires_grad_(False).eval(), nn.Linear(16, 4)
    experts = nn.ModuleList(nn.Linear(16, 4) for _ in range(3))
    optimizer = torch.optim.Adam([*experts.parameters(), *unused.parameters()])
    for step in range(18):
        features = body(torch.randn(8, 16))
        unused(features)
        update(optimizer, experts[step // 6](features).square().mean())


def rank(number, store):
    dist.init_process_group("gloo", init_method=store, rank=number, world_size=2)
    wrapped = nn.parallel.DistributedDataParallel(nn.Linear(16, 4))
    bypassed = nn.parallel.DistributedDataParallel(nn.Linear(16, 4))
    optimizer = torch.optim.SGD([*wrapped.parameters(), *bypassed.parameters()], lr=0.1)
    for _ in range(6):
        x = torch.randn(8, 16)
        y = wrapped(x)  # duplicate-data: ranks 0 and 1
        optimizer.zero_grad()
        (y.square().mean() + (bypassed.module(x) - number).square().mean()).backward()
        optimizer.step()  # rank-divergence: the weights of `bypassed` drift
    dist.destroy_process_group()


def in_a_process(job):
    if (child := os.fork()) == 0:
        job()
        sys.stdout.flush()
        os._exit(0)
    return child


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Importing the compiler, as a first optimiser does, takes longer than all the cases.
    import torch._dynamo

    wrong = [head_left_out, graph_cut, never_cleared, never_cleared_by_hand, suspect_losses, modes]
    healthy = [adversaries, scaled_with_a_teacher, master_weights, experts_over_a_frozen_body]
    wrong += [nothing_is_trained, layers_in_a_list, cleared_too_early, one_class]
    for case in [*wrong, workers, runs_away, *healthy]:
        assert os.waitpid(in_a_process(case), 0)[1] == 0, case
    with tempfile.TemporaryDirectory() as folder:
        ranks = [in_a_process(lambda n=n: rank(n, f"file://{folder}/store")) for n in range(2)]
        assert [os.waitpid(child, 0)[1] for child in ranks] == [0, 0]
