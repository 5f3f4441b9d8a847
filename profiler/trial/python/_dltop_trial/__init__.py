"""Counts a trial's steps, ends it after enough of them, and writes down their times or results.

A trial's copy of the step loop calls `passes` or `goes_on`. A loop that cannot be edited is counted
by its optimiser, or else by the calls of its model.
"""

from __future__ import annotations

import atexit
import json
import os
import resource
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from .values import Recorder

_SETTINGS = json.loads(os.environ["DLTOP_TRIAL"])
# What follows the loop may use what a patch has put off, so it runs too, for this many seconds.
_AFTERWARDS = 10.0
# With no loop to go by, a recording takes this many calls of a model for a step.
_CALLS_A_STEP = 10
# An agent acts for a while before it learns, so a recording waits this many seconds for an update.
_UNTIL_TRAINING = 5.0


class _Trial:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.steps = 0
        self.pid: int | None = None
        self.is_over = False
        self.awaits_an_update = _SETTINGS["counter"] == "training-loop"
        self.depth = self.calls = 0
        self.first_call = 0.0
        self.early_reads: list[dict[str, object]] = []
        self.recorder = Recorder(torch, self.write) if _SETTINGS["purpose"] == "values" else None

    def write(self, entry: dict[str, object]) -> None:
        # A patch may move a read above the loop. Only a process that comes to it is to write.
        if self.pid is None and entry.get("kind") == "read":
            self.early_reads.append(entry)
        # A loader's workers inherit this object, and have no steps.
        if self.pid == os.getpid():
            rank = self.torch.distributed.get_rank() if self.is_a_rank() else os.environ.get("RANK")
            with open(os.path.join(_SETTINGS["folder"], f"{rank or 0}.jsonl"), "a") as file:
                file.write(json.dumps({"step": self.steps, **entry}) + "\n")

    def is_a_rank(self) -> bool:
        distributed = self.torch.distributed
        return bool(distributed.is_available() and distributed.is_initialized())

    def tick(self) -> bool:
        """Marks the edge of a step, and returns whether another is wanted."""
        if self.is_over:
            self.end()
        if self.awaits_an_update:
            return True
        if self.pid is None:
            self.pid = os.getpid()
            atexit.register(self.look_back)
            for entry in self.early_reads:
                self.write(entry)
        cuda, peak = self.torch.cuda, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if cuda.is_initialized():
            cuda.synchronize()
            peak = cuda.max_memory_allocated()
        self.write({"ended_ns": time.perf_counter_ns(), "peak_bytes": peak})
        self.is_over = self.steps >= _SETTINGS["steps"]
        if self.recorder:
            self.recorder.look(whole=self.is_over or self.steps.bit_count() == 1)
        if self.is_over and not (self.recorder and _SETTINGS["counter"].endswith("loop")):
            self.end()
        if self.is_over:
            timer = threading.Timer(_AFTERWARDS, self.end)
            timer.daemon = True
            timer.start()
        self.steps += 1
        self.write({"began_ns": time.perf_counter_ns()})
        return not self.is_over

    def look_back(self) -> None:
        if self.recorder:
            self.steps = _SETTINGS["steps"] + 2
            self.recorder.look(whole=True)
            self.write({"has_ended": True})

    def end(self) -> None:
        if _SETTINGS["purpose"] == "recording":
            raise SystemExit(0)
        sys.stdout.flush()
        os._exit(0)

    def count_without_a_loop(self) -> None:
        counter = _SETTINGS["counter"]
        if counter in ("optimizer", "either", "training-loop"):
            from torch.optim.optimizer import register_optimizer_step_post_hook

            register_optimizer_step_post_hook(self.after_update)
        if counter in ("model", "either") or self.recorder:
            hooks = self.torch.nn.modules.module
            hooks.register_module_forward_pre_hook(self.before_call)
            hooks.register_module_forward_hook(self.after_call, always_call=True)

    def after_update(self, *_: object) -> None:
        self.awaits_an_update = False
        if _SETTINGS["counter"] != "training-loop":
            self.tick()

    def before_call(self, *_: object) -> None:
        if self.torch.compiler.is_compiling():
            return
        if self.depth == 0 and _SETTINGS["counter"] == "model":
            self.tick()
        elif self.depth == 0 and _SETTINGS["counter"] == "either" and self.pid is None:
            self.calls += 1
            self.first_call = self.first_call or time.monotonic()
            is_late = time.monotonic() - self.first_call > _UNTIL_TRAINING
            if is_late and self.calls >= _CALLS_A_STEP * _SETTINGS["steps"]:
                self.end()
        self.depth += 1

    def after_call(self, module: Any, _: object, output: object) -> None:
        if self.torch.compiler.is_compiling():
            return
        self.depth = max(self.depth - 1, 0)
        if self.depth == 0 and self.recorder:
            self.recorder.note_output(module, output)


_trial: _Trial | None = None


def start(torch: Any) -> None:
    global _trial
    _trial = _Trial(torch)
    _trial.count_without_a_loop()


def goes_on() -> bool:
    return _trial is None or _trial.tick()


def passes(items: Iterable[Any]) -> Iterator[Any]:
    # The wait for an item is part of its step.
    is_first = _trial is None or _trial.pid is None or _trial.is_over
    if is_first and not goes_on():
        return
    for item in items:
        yield item
        if not goes_on():
            return
