"""Starts dltop's probe once the program has imported torch.

dltop puts this folder first on PYTHONPATH. A program that never imports torch pays for one more
entry in `sys.meta_path`, and nothing else. `dltop attach` runs this file under another name, and
calls `attach`.
"""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False  # Importing `typing` would slow down the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_STARTED = time.time()


class _TorchFinder:
    """Lets the other finders find torch, and adds one step to the end of its import."""

    # A later finder may ask all the others in turn, this one among them.
    _is_asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._is_asking or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        self._is_asking = True
        try:
            for finder in filter(lambda each: hasattr(each, "find_spec"), later):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    self._follow(spec)
                    return spec
        finally:
            self._is_asking = False
        return None

    def _follow(self, spec: ModuleSpec) -> None:
        loader = spec.loader
        # A loader without a path serves other modules too, as a zip file's does.
        if loader is None or not hasattr(loader, "path"):
            return
        execute = loader.exec_module

        def execute_then_start(module: ModuleType) -> None:
            del loader.exec_module
            _announce()
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _start(module)

        loader.exec_module = execute_then_start  # type: ignore[method-assign]


def _announce() -> None:
    import contextlib

    # `_start` meets the same error, and reports it.
    with contextlib.suppress(Exception):
        _probe().announce()


def _start(torch: ModuleType) -> None:
    try:
        _probe().start(torch, _STARTED)
    except Exception as error:
        _complain(error)


def attach(home: str) -> None:
    """Runs on a thread of its own, which has none of the program's modes and tracers."""
    from _thread import allocate_lock

    try:
        # Two dltops may attach at once, and each runs a copy of this file.
        with vars(sys).setdefault("_dltop_attaching", allocate_lock()):
            _probe().attach(__import__("torch"), home)
    except Exception as error:
        _complain(error)


def _probe() -> ModuleType:
    from importlib import util

    if "_dltop" not in sys.modules:
        package = os.path.join(_FOLDER, "_dltop", "__init__.py")
        spec = util.spec_from_file_location("_dltop", package)
        assert spec is not None and spec.loader is not None
        sys.modules["_dltop"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["_dltop"])
    return sys.modules["_dltop"]


def _complain(error: Exception) -> None:
    if sys.stderr is not None:
        sys.stderr.write(f"dltop: PyTorch is not watched, and the program goes on: {error}\n")


def _run_the_hidden_sitecustomize() -> None:
    """Leaves `sys.path` as it would be without dltop, and imports the module that this one hid."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    # Under nested dltops, the first probe on the path is the one that runs.
    if not any(type(finder).__name__ == _TorchFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, _TorchFinder())
    _run_the_hidden_sitecustomize()
