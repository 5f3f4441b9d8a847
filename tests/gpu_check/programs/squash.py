"""A Triton kernel, which no op launches. On the CPU it needs TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl


@triton.jit
def squash_kernel(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count)
    tl.store(target + at, x / (1 + tl.abs(x)), mask=at < count)


def squash(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    squash_kernel[(triton.cdiv(x.numel(), 1024),)](x, result, x.numel(), BLOCK=1024)
    return result
