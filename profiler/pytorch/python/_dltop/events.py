"""Lets the probe's Python side record what only Python can see.

Each function is one variant of `PythonEvent` in `src/probe/python_events.rs`. Any thread may call
it, also inside an op or from a callback of the collector. It raises nothing, and does nothing
before the process's first op or while nobody watches.
"""

from __future__ import annotations

from .native import Library

_library: Library | None = None


def connect(library: Library) -> None:
    global _library
    _library = library


def range_ended(name: str, duration_ns: int) -> None:
    """Records a named period of this thread that ends now, unless this is between two windows."""
    _emit("range", {"name": name, "duration_ns": duration_ns})


def blind_spot(sentence: str) -> None:
    """Tells the user, in the report, of something that cannot be seen."""
    _emit("blind_spot", sentence)


def exiting(cause: int) -> None:
    """Says why Python exits, as one of the codes in `ending.py`."""
    _emit("exit", cause)


def _emit(kind: str, fields: object) -> None:
    if _library is not None:
        _library.tell("emit", {kind: fields})
