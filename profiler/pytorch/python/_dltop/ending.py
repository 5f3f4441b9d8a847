"""Tells whether an error has ended the program, and whether that was an allocator's."""

from __future__ import annotations

import contextlib
import sys

from . import events

# The codes of `ExitCause` in the trace.
_DONE, _ERROR, _OUT_OF_MEMORY = 0, 1, 2
_MAX_CHAIN = 32


def report() -> None:
    """Runs at exit. Python has kept the error that it printed, if there was one."""
    with contextlib.suppress(Exception):
        events.exiting(_cause(getattr(sys, "last_value", None)))


def _cause(error: BaseException | None) -> int:
    if error is None:
        return _DONE
    for _ in range(_MAX_CHAIN):
        texts = [each for each in error.args if isinstance(each, str)]
        if type(error).__name__ == "OutOfMemoryError" or any(
            "DefaultCPUAllocator" in text for text in texts
        ):
            return _OUT_OF_MEMORY
        error = error.__cause__ or error.__context__
        if error is None:
            break
    return _ERROR
