"""Small models on real torch, for the rules that read what tensors hold or follow autograd.

Every line of such a finding ends in `waste:` and the rule. Any other of those rules is false.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
STEPS = range(8)
loops = []


def loop(function):
    loops.append(function)
    return function


def encoder(*middle):
    return nn.Sequential(nn.Linear(32, 64), *middle, nn.GELU(), nn.Linear(64, 16)).requires_grad_(
        False
    )


def learner(width=16):
    head = nn.Linear(width, 4)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)

    def learn(features):
        optimizer.zero_grad()
        head(features).square().mean().backward()
        optimizer.step()

    return learn


def epochs(count=3, samples=150):
    data = torch.randn(samples, 32)
    return [data[rows] for _ in range(count) for rows in torch.randperm(samples).split(16)]


@loop
def frozen_encoder_in_shuffled_batches():
    model, learn = encoder(), learner()
    for batch in epochs():
        features = model(batch)  # waste: epoch-invariant
        learn(F.dropout(features))


@loop
def frozen_tokens_padded_to_the_longest():
    table, mix, learn = nn.Embedding(99, 16), nn.Linear(16, 16), learner()
    texts = [torch.randint(1, 99, (length,)) for length in torch.randint(5, 8, (96,)).tolist()]
    for rows in [rows for _ in range(3) for rows in torch.randperm(96).split(8)]:
        tokens = nn.utils.rnn.pad_sequence([texts[row] for row in rows.tolist()], batch_first=True)
        with torch.no_grad():
            features = mix(table(tokens))  # waste: epoch-invariant
        learn(features)


@loop
def flipped_samples():
    model, learn = encoder(), learner()
    for batch in epochs(8):
        learn(model(torch.where(torch.rand(len(batch), 1) < 0.5, batch, batch.flip(1))))


@loop
def normalised_by_the_batch():
    model, learn = encoder(nn.BatchNorm1d(64, track_running_stats=False)), learner()
    for batch in epochs():
        learn(model(batch))


@loop
def momentum_teacher():
    model, learn = encoder(), learner()
    for batch in epochs():
        learn(model(batch))
        model[0].weight.mul_(0.999999)


def decode(next_token, count=8):
    tokens = torch.randint(50, (2, 12))
    with torch.no_grad():
        for _ in range(count):
            scores = next_token(tokens)
            tokens = torch.cat([tokens, scores.argmax(-1, keepdim=True)], 1)


class Attention(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.is_causal, self.table, self.qkv = is_causal, nn.Embedding(50, 32), nn.Linear(32, 96)

    def forward(self, tokens):
        q, k, v = self.qkv(self.table(tokens)).chunk(3, -1)
        scores = q @ k.mT / 6
        if self.is_causal:
            scores = scores.masked_fill(torch.ones_like(scores[0]).triu(1).bool(), -1e9)
        return scores.softmax(-1) @ v


@loop
def attention_by_hand_with_no_cache():
    model = Attention(is_causal=True)
    decode(lambda tokens: model(tokens)[:, -1])  # waste: prefix-recompute


@loop
def attention_both_ways():
    model = Attention(is_causal=False)
    decode(lambda tokens: model(tokens)[:, -1])


@loop
def recurrent_layers_from_the_start():
    table = nn.Embedding(50, 16)
    one_way, both_ways = nn.GRU(16, 50), nn.GRU(16, 25, bidirectional=True)
    decode(lambda tokens: one_way(table(tokens.T))[0][-1])  # waste: prefix-recompute
    decode(lambda tokens: both_ways(table(tokens.T))[0][-1])


def padded(length=64):
    used = torch.randint(4, 12, (4, 1))
    return torch.randint(1, 50, (4, length)) * (torch.arange(length) < used)


@loop
def masked_padding():
    table, layer = (
        nn.Embedding(50, 16),
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(),
    )
    with torch.no_grad():
        for tokens in [padded() for _ in STEPS]:
            layer(table(tokens), src_key_padding_mask=tokens == 0)[:, 0].tolist()  # waste: padding
        for tokens in [padded() for _ in STEPS]:
            layer(table(tokens), src_key_padding_mask=tokens == 0).mean(1).tolist()
        window = torch.ones(64, 64).triu(1).bool() | torch.ones(64, 64).tril(-4).bool()
        for _ in STEPS:
            layer(torch.randn(4, 64, 16), src_mask=window).tolist()


@loop
def padding_that_the_loss_ignores():
    table, gru = nn.Embedding(50, 16), nn.GRU(16, 50, batch_first=True)
    with torch.no_grad():
        for tokens in [padded() for _ in STEPS]:
            scores = gru(table(tokens))[0].mT  # waste: padding
            F.cross_entropy(scores, tokens, ignore_index=0).item()  # waste: padding
        for tokens in [padded() for _ in STEPS]:
            F.cross_entropy(gru(table(tokens))[0].mT, tokens).item()


def deep():
    return nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())])


@loop
def graphs_that_nothing_reads():
    model, scores = deep(), []
    for _ in STEPS:
        scores.append(model(torch.randn(512, 64)).sum().item())  # waste: unused-graph
    for _ in STEPS:
        x = torch.randn(512, 64, requires_grad=True)
        torch.autograd.grad(model(x).sum(), x)[0].tolist()
    for _ in STEPS:
        min([model(torch.randn(512, 64)).sum() for _ in range(3)]).backward()


@loop
def one_function_that_trains_and_evaluates():
    def run(model, trains):
        for _ in STEPS:
            loss = model(torch.randn(512, 64)).sum()
            loss.backward() if trains else loss.item()

    model = deep()
    run(model, trains=True)
    run(model, trains=False)  # waste: unused-graph


@loop
def graphs_that_are_read_much_later():
    model, losses = deep(), []
    for _ in STEPS:
        losses.append(model(torch.randn(512, 64)).sum())
    torch.stack(losses).sum().backward()


@loop
def small_calls():
    learn = learner()
    for _ in STEPS:
        points, labels, table = torch.randn(12, 16), torch.randint(9, (12,)), torch.empty(12, 16)
        for row in range(12):
            table[row] = points[row] / points[row].norm()  # waste: unbatched-loop
        total = torch.zeros(16)
        for label in range(9):
            total = total + (points * (labels == label)[:, None]).sum(0)  # waste: unbatched-loop
        means = []
        for group in torch.randn(12, 6, 16):
            mean = 0
            for member in group:
                mean = mean + member.sin()  # waste: unbatched-loop
            means.append((mean / 6).exp())  # waste: unbatched-loop
        returns, running = [], torch.zeros(16)
        for point in points:
            running = point + 0.9 * running
            returns.append(running)
        for row in range(1, 12):
            points[row] += points[row - 1].tanh()
        learn(table + total + points + torch.stack(returns) + torch.stack(means))


@loop
def weight_gradients_of_convolutions():
    judge, picture = nn.Conv2d(3, 8, 3), torch.randn(1, 3, 12, 12, requires_grad=True)
    optimizer = torch.optim.SGD([picture], lr=0.1)
    for _ in STEPS:
        optimizer.zero_grad()
        judge(picture).square().mean().backward()  # waste: dead-result
        optimizer.step()


@loop
def an_actor_in_every_second_step():
    actor, critic = nn.Linear(16, 16), nn.Linear(16, 1)
    of_actor, of_critic = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (actor, critic))
    for step in range(12):
        of_critic.zero_grad()
        critic(torch.randn(8, 16)).square().mean().backward()
        of_critic.step()
        if step % 2:
            of_actor.zero_grad()
            critic(actor(torch.randn(8, 16))).mean().backward()  # waste: dead-result
            of_actor.step()


@loop
def deep_copies():
    learn = learner()
    for _ in STEPS:
        batch = {"x": torch.randn(8, 16)}
        read = [copy.deepcopy(batch) for _ in range(3)]  # waste: repeated-op
        changed = [copy.deepcopy(batch)["x"].add_(torch.randn(16)) for _ in range(3)]
        learn(torch.cat([each["x"] for each in read] + changed))


@loop
def sparse_products():
    learn, fixed, edited = learner(), torch.eye(16).to_sparse(), torch.eye(16).to_sparse()
    for _ in STEPS:
        x, results = torch.randn(16, 16), []
        for _ in range(2):
            results.append(torch.sparse.mm(fixed, x))  # waste: repeated-op
            # The view of a sparse tensor has inner ops that write.
            results.append(torch.sparse.mm(edited.t(), x))
            edited.values().mul_(0.5)
        learn(torch.cat(results))


# Each has a line of its own, so that no loop is around theirs.
exec("\n".join(f"loops[{number}]()" for number in range(len(loops))))
