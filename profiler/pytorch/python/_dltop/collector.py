"""Has the garbage collector tell the probe as it starts and stops."""

import ctypes
import gc

from .native import Library


def watch(library: Library) -> None:
    library.calibrate("watch_collector", None)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    gc.callbacks.append(new_function(library.address("DLTOP_COLLECTOR_CALLBACK"), None, None))
