"""Emits events as the probe's own Python side does, from each place where that may have to."""

import gc
import sys
import threading
import time

import torch

events = sys.modules["_dltop"].events
events.range_ended("before the first op", 1)


def on_collection(phase, info):
    if phase == "stop" and info["generation"] == 2:
        events.range_ended("in the collector", 1000)


@torch.library.custom_op("emits::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    events.range_ended("in an op", 1000)
    return x * 2


double(torch.ones(2))
gc.disable()
gc.callbacks.append(on_collection)
gc.collect()
gc.callbacks.remove(on_collection)
time.sleep(0.01)
thread = threading.Thread(target=events.range_ended, args=("on another thread", 5_000_000))
thread.start()
thread.join()
events.range_ended("with a duration that cannot be", -1)
events.blind_spot("Python has said this.")
print("done")
