"""Loads the probe into a process that has imported torch, and tells it what only Python knows."""

from __future__ import annotations

import atexit
import os
import platform
import sys
import sysconfig
import threading
from typing import Any

from . import calibration, cells, collector, compiler, ending, events, groups, methods, schemas
from .native import Library, ProbeError

_started = threading.Lock()


def announce() -> None:
    """Shows dltop that this process will be watched, before torch's libraries load."""
    Library().tell("announce")


def attach(torch: Any, home: str) -> None:
    """Makes a program that is already running watchable, by a socket in the folder `home`."""
    library = Library()
    library.call("attach", home)
    start(torch, None)
    library.call("listen", None)
    groups.tell(torch, library, is_new=False)
    compiler.tell_the_past(library)


def start(torch: Any, started: float | None) -> None:
    """`started` is the time at which Python started, if the probe was there to see it."""
    if not _started.acquire(blocking=False):
        return
    library = Library()
    framework = f"torch {getattr(torch, '__version__', '?')}"
    try:
        _require_a_known_platform()
        calibration.run(torch, library)
        methods.watch(torch, library)
        collector.watch(library)
        settings = {
            "framework": framework,
            "torch_folder": os.path.dirname(torch.__file__),
            "framework_folders": [os.path.dirname(os.__file__), library.folder],
            "ops": schemas.describe_all(torch),
            "started": started,
            "sees_compilations": compiler.watch(torch, library),
            "sees_collectives": groups.watch(torch, library),
            "cells": cells.earlier(),
        }
        library.call("start", settings)
        events.connect(library)
        os.register_at_fork(after_in_child=lambda: library.tell("forked"))
    except Exception as error:
        library.call("stand_down", {"framework": framework, "reason": str(error)})
    atexit.register(library.tell, "finish")
    atexit.register(ending.report)


def _require_a_known_platform() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise ProbeError("the probe works on Linux, on x86-64 and aarch64 only")
    unusual = sysconfig.get_config_var("Py_GIL_DISABLED") or hasattr(sys, "getobjects")
    if sys.implementation.name != "cpython" or unusual:
        raise ProbeError("the probe works on standard builds of CPython only")
