"""Times the steps of two models. With --profile, also under torch.profiler and after it."""

import gc
import statistics
import sys
import time

import torch
from common import IS_CARD, finish
from layers import descend, language_model, words

# The width, the batch's shape and the steps. On a card, the first is bound by launching.
SIZES = {"small": (128, (4, 64), 250), "large": (1024, (32, 512), 50)}
# The first window of a sampled recording has ten steps.
WARM_UP = 15


def time_steps(name: str, share: float) -> dict[str, float]:
    (model, optimizer), (_, shape, steps), times = models[name], SIZES[name], []
    for _ in range(WARM_UP + int(share * steps)):
        started = time.perf_counter()
        descend(model, optimizer, *words(*shape)).item()
        times.append(time.perf_counter() - started)
    return {"mean": statistics.mean(times[WARM_UP:]), "median": statistics.median(times[WARM_UP:])}


def time_both(share: float = 1) -> dict[str, dict]:
    # A line each, so that they are two activities.
    small = time_steps("small", share)
    return {"small": small, "large": time_steps("large", share)}


if not IS_CARD:
    SIZES = dict.fromkeys(SIZES, (64, (1, 4), 10))
torch.manual_seed(0)
models = {}
for name, (width, _, _) in SIZES.items():
    model = language_model(width, depth=4)
    models[name] = model, torch.optim.AdamW(model.parameters(), fused=True)
# One full collection among the steps would outweigh what is measured.
gc.freeze()
figures = {"plain": time_both()}
if "--profile" in sys.argv:
    with torch.profiler.profile():
        figures["during"] = time_both(share=0.2)
    figures["after"] = time_both()
finish(**figures)
