"""Seeds every Python of a trial alike, and starts the trial's harness once torch is imported."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable, Sequence
from importlib import util
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_SEED = int(os.environ.get("RANK", "0"))


def _start_torch(torch: Any) -> None:
    import _dltop_trial

    torch.manual_seed(_SEED)
    _dltop_trial.start(torch)


def _seed_numpy(module: Any) -> None:
    module.seed(_SEED)
    make = module.default_rng
    seeds = random.Random(_SEED)
    module.default_rng = lambda seed=None: make(seeds.getrandbits(32) if seed is None else seed)


class _AfterImport:
    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self._actions = actions

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        action = self._actions.pop(name, None)
        if action is None:
            return None
        spec = util.find_spec(name)
        # A look that imports nothing, as libraries make, must not use the action up.
        self._actions[name] = action
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if self._actions.pop(name, None):
                action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    own = os.path.dirname(os.path.abspath(__file__))
    path, this = sys.path[:], sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in path if os.path.abspath(entry) != own]
    try:
        if util.find_spec(__name__):
            __import__(__name__)
    finally:
        sys.path.append(own)
        sys.modules.setdefault(__name__, this)


random.seed(_SEED)
sys.meta_path.insert(0, _AfterImport({"torch": _start_torch, "numpy.random": _seed_numpy}))
_run_the_hidden_sitecustomize()
