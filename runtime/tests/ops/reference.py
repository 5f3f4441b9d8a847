"""Replaces the tensors in a safetensors file by what PyTorch computes from them."""

import math
import sys

import torch
import torch.nn.functional as F
from safetensors.torch import load, save_file
from torch import nn


def picks(shape, limit):
    return (torch.arange(math.prod(shape)) ** 2 % 101 % limit).reshape(shape)


def regular(x):
    return x + torch.eye(x.shape[-1]).flip(0) * (3 + x.shape[-1] / 2)


def ops(given, *expressions):
    helpers = {
        "torch": torch,
        "F": F,
        "attention": F.scaled_dot_product_attention,
        "picks": picks,
        "positive": lambda x: x * x + 0.5,
        "regular": regular,
    }
    results = {}
    for number, expression in enumerate(expressions):
        names = [name for name in "abc" if f"{number}.{name}" in given]
        inputs = {name: given[f"{number}.{name}"].requires_grad_() for name in names}
        result = results[f"{number}.result"] = eval(expression, helpers, inputs)
        if result.requires_grad:
            result.backward(given[f"{number}.weights"])
            results |= {f"{number}.{name}": each.grad for name, each in inputs.items()}
    return results


def train(given, optimizer_name):
    """The model of models.rs, out of PyTorch's own layers."""
    conv, norm = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8)
    gru = nn.GRU(8, 8, batch_first=True)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=True)
    model, attention = nn.ModuleList([conv, norm, gru, layer]), layer.self_attn
    # Each of the runtime's tensors, as a view of one of PyTorch's.
    views = {"norm.running_mean": norm.running_mean, "norm.running_var": norm.running_var}
    maps = {
        "gru.input": (gru.weight_ih_l0, gru.bias_ih_l0),
        "gru.state": (gru.weight_hh_l0, gru.bias_hh_l0),
        "layer.attention.output": (attention.out_proj.weight, attention.out_proj.bias),
        "layer.expand": (layer.linear1.weight, layer.linear1.bias),
        "layer.contract": (layer.linear2.weight, layer.linear2.bias),
        "layer.attention_norm": (layer.norm1.weight, layer.norm1.bias),
        "layer.feed_forward_norm": (layer.norm2.weight, layer.norm2.bias),
        "norm": (norm.weight, norm.bias),
        "conv": (conv.weight, conv.bias),
    }
    weights, biases = attention.in_proj_weight.data.chunk(3), attention.in_proj_bias.data.chunk(3)
    for index, name in enumerate(["query", "key", "value"]):
        maps[f"layer.attention.{name}"] = weights[index], biases[index]
    for name, (weight, bias) in maps.items():
        views[f"{name}.weight"] = weight.data.T if weight.dim() == 2 else weight.data
        views[f"{name}.bias"] = bias.data
    for name, view in views.items():
        view.copy_(given[name])

    def forward():
        features = F.max_pool2d(norm(conv(given["images"])).relu(), 2).flatten(2).mT
        mask = nn.Transformer.generate_square_subsequent_mask(features.shape[1])
        return layer(gru(features)[0], mask, is_causal=True)

    if optimizer_name == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.3)
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(forward().flatten(0, 1), given["targets"].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    norm.eval()
    return views | {"inference": forward()}


def widths(given):
    kinds = {"f16": torch.half, "bf16": torch.bfloat16, "f64": torch.double, "i32": torch.int32}
    return given | {name: given["values"].to(kind) for name, kind in kinds.items()}


path, task, *arguments = sys.argv[1:]
with open(path, "rb") as file:
    computed = globals()[task](load(file.read()), *arguments)
save_file({name: each.detach().contiguous().clone() for name, each in computed.items()}, path)
