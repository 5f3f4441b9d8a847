"""Prints a digest of the results and gradients of ops that a watcher could disturb."""

import hashlib
import sys
import threading
import warnings

import torch
import torch.utils.checkpoint
from torch import nn

warnings.simplefilter("ignore")
torch.manual_seed(0)


def show(name, *tensors):
    data = b"".join(tensor.detach().float().numpy().tobytes() for tensor in tensors)
    print("digest", name, hashlib.sha256(data).hexdigest())


class Marked(torch.Tensor):
    pass


print(sys.path, torch.is_grad_enabled(), torch.get_default_dtype())
for _ in range(3):
    for name, op in {
        "prod": lambda x: x.prod(0),
        "cumprod": lambda x: x.cumprod(1),
        "masked_fill": lambda x: x.masked_fill(x > 0, x[0, 0]),
        "eigvalsh": torch.linalg.eigvalsh,
        "svdvals": torch.linalg.svdvals,
        "matrix_norm": lambda x: torch.linalg.matrix_norm(x, 2),
        "attention": lambda x: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3),
        "sparse": lambda x: torch.sparse.mm(torch.eye(8).to_sparse(), x),
        "subclass": lambda x: x.as_subclass(Marked).exp(),
        "complex": lambda x: torch.complex(x, x).conj().imag * 2,
        "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True),
        "rank 7": lambda x: x.view(2, 2, 2, 2, 2, 2, 1).sin(),
        "empty": lambda x: x[:0].sum() + x[8:, 8:].clone().sum(),
    }.items():
        x = torch.randn(8, 8, requires_grad=True)
        result = op(x)
        result.sum().backward()
        show(name, result, x.grad)

    for options in ({"foreach": True}, {"fused": True}):
        lstm = nn.LSTM(8, 8)
        optimizer = torch.optim.AdamW(lstm.parameters(), **options)
        lstm(torch.randn(4, 2, 8))[0].sum().backward()
        optimizer.step()
        show("lstm", *lstm.parameters())

    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.inference_mode():
        show("fast path", encoder(torch.randn(2, 4, 8)))
    with torch.autocast("cpu"):
        show("autocast", encoder.linear1(torch.randn(2, 8)))

    show("nested", *(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]) * 2).unbind())
    print((torch.ones(2, device="meta") + 1).shape)
    for failing in (lambda: torch.ones(2) @ torch.ones(3), lambda: torch.empty(1 << 50)):
        try:
            failing()
        except RuntimeError:
            print("raised")

    thread = threading.Thread(target=lambda: show("thread", torch.randn(4).exp()))
    thread.start()
    thread.join()

with torch.profiler.profile(profile_memory=True) as profile:
    torch.ones(4).exp()
print(sorted(event.name for event in profile.events()))
