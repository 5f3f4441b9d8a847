"""Loads the probe into a process that has imported torch, and tells it what only Python knows."""

import atexit
import os
import platform
import sys
import sysconfig
import threading
from typing import Any

from . import calibration, methods, schemas
from .native import Library, ProbeError

_started = threading.Lock()


def attach(torch: Any, home: str) -> None:
    """Makes a program that is under way watchable, by a socket in the folder `home`."""
    library = Library()
    library.call("attach", home)
    start(torch)
    library.call("listen", None)


def start(torch: Any) -> None:
    if not _started.acquire(blocking=False):
        return
    library = Library()
    framework = f"torch {getattr(torch, '__version__', '?')}"
    try:
        _require_a_known_platform()
        calibration.run(torch, library)
        methods.watch(torch, library)
        settings = {
            "framework": framework,
            "torch_folder": os.path.dirname(torch.__file__),
            "framework_folders": [os.path.dirname(os.__file__), library.folder],
            "ops": schemas.describe_all(torch),
        }
        library.call("start", settings)
        os.register_at_fork(after_in_child=lambda: library.tell("forked"))
    except Exception as error:
        library.call("stand_down", {"framework": framework, "reason": str(error)})
    atexit.register(library.tell, "finish")


def _require_a_known_platform() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise ProbeError("the probe works on Linux x86-64 only")
    unusual = sysconfig.get_config_var("Py_GIL_DISABLED") or hasattr(sys, "getobjects")
    if sys.implementation.name != "cpython" or unusual:
        raise ProbeError("the probe works on standard builds of CPython only")
