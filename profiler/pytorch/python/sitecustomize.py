"""Starts dltop's probe once the program has imported torch.

dltop puts this folder first on PYTHONPATH. A program that never imports torch pays for one more
entry in `sys.meta_path`, and nothing else.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow down the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _TorchFinder:
    """Lets the other finders find torch, and adds one step to the end of its import."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._follow(spec)
                return spec
        return None

    def _follow(self, spec: ModuleSpec) -> None:
        loader = spec.loader
        # A loader without a path serves other modules too, as a zip file's does.
        if loader is None or not hasattr(loader, "path"):
            return
        execute = loader.exec_module

        def execute_then_start(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _start(module)

        loader.exec_module = execute_then_start  # type: ignore[method-assign]


def _start(torch: ModuleType) -> None:
    try:
        from importlib import util

        package = os.path.join(_FOLDER, "_dltop", "__init__.py")
        spec = util.spec_from_file_location("_dltop", package)
        assert spec is not None and spec.loader is not None
        probe = sys.modules["_dltop"] = util.module_from_spec(spec)
        spec.loader.exec_module(probe)
        probe.start(torch)
    except Exception as error:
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


# Under nested dltops, the first probe on the path is the one that runs.
if not any(type(finder).__name__ == _TorchFinder.__name__ for finder in sys.meta_path):
    sys.meta_path.insert(0, _TorchFinder())
_run_the_hidden_sitecustomize()
