"""Runs one workload, as `workload.py FILE SCHEDULE [WATCHER]`.

A workload is a file whose `build()` gives two functions: one step, and a checksum of the results.
In the schedule `in-turns`, each line of input asks for some steps, and gets their time and
processor time. In `whole`, it runs 32 steps and prints what it measured as JSON.
"""

import contextlib
import gzip
import json
import os
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path

import torch

WATCHERS = {
    "none": contextlib.nullcontext,
    "anomaly": torch.autograd.detect_anomaly,
    "plain": torch.profiler.profile,
    "full": lambda: torch.profiler.profile(
        record_shapes=True, with_stack=True, profile_memory=True
    ),
}


def in_turns(step, checksum, watcher):
    print(os.getpid(), flush=True)
    clocks = [time.perf_counter, time.process_time]
    with WATCHERS[watcher]():
        left, started = int(input()), [clock() for clock in clocks]
        for _ in range(sys.maxsize):
            step()
            if (left := left - 1) == 0:
                print(*(now() - at for now, at in zip(clocks, started, strict=True)), flush=True)
                if (left := int(input())) == 0:
                    break
                started = [clock() for clock in clocks]
        print(checksum(), flush=True)
        if watcher in ("plain", "full"):
            # Stopping torch's profiler takes minutes.
            os._exit(0)


def whole(step, watcher):
    # Of the full profiler only the size of a step matters.
    steps = 8 if watcher == "full" else 32
    with WATCHERS[watcher]() as profiler:
        for _ in range(steps):
            step()
        result = {"steps": steps, "ended": time.time()}
    if watcher == "plain":
        profiler.key_averages().table()
        result["answer"] = time.time() - result["ended"]
    if watcher == "full":
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            result["bytes"] = len(gzip.compress(Path(folder, "trace.json").read_bytes(), 6))
    result["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps(result))


def main(path, schedule, watcher="none"):
    torch.set_num_threads(1)
    step, checksum = runpy.run_path(path)["build"]()
    if schedule == "in-turns":
        in_turns(step, checksum, watcher)
    else:
        whole(step, watcher)


main(*sys.argv[1:])
