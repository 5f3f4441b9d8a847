"""Lists the cells that IPython ran before the probe started, and those that it is running.

Each is an `EarlierCell` of `src/probe/cells.rs`. The probe reads later ones by itself, in the same
way: see `src/sys/python/ipython.rs`.
"""

from __future__ import annotations

import contextlib
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_RUN_CODE = ("/IPython/core/interactiveshell.py", "run_code")
_TIME = ("/IPython/core/magics/execution.py", "time")

# The probe knows code by the addresses of these.
_KEPT_ALIVE: list[bytes] = []


def earlier() -> list[dict[str, object]]:
    module = sys.modules.get("IPython.core.interactiveshell")
    if module is None:
        return []
    cells: list[dict[str, object]] = []
    # An IPython that is laid out otherwise loses its source, and is still watched.
    with contextlib.suppress(Exception):
        for thread in list(sys._current_frames()):
            cells.extend(_running(thread))
    running = {cell["file"] for cell in cells}
    with contextlib.suppress(Exception):
        known = _known(module.InteractiveShell._instance)
        cells.extend(cell for cell in known if cell["file"] not in running)
    return cells


def _known(shell: Any) -> Iterator[dict[str, object]]:
    typed, parsed = shell.history_manager.input_hist_raw, shell.history_manager.input_hist_parsed
    for file, count in shell.compile._filename_map.copy().items():
        text = _cached_text(file)
        if text is None:
            continue
        # A cell outside the history, as the body of `%%capture` is, may have the next one's count.
        number, opening = None, ""
        for near in filter(lambda each: 0 < each < len(parsed), (count - 1, count)):
            is_body = typed[near].lstrip().startswith("%%")
            is_body = is_body and typed[near].rstrip().endswith(text.strip())
            if is_body or parsed[near].strip() == text.strip():
                number, opening = near, typed[near]
        yield _cell(file, text, number, opening, [])


def _running(thread: int) -> Iterator[dict[str, object]]:
    frames = _frames(thread)
    number, opening, is_outermost = None, "", True
    for frame, called in zip(frames, frames[1:], strict=False):
        code, text = called.f_code, None
        if _runs(frame, _RUN_CODE) and frame.f_locals["code_obj"] is code:
            text, result = _cached_text(code.co_filename), frame.f_locals["result"]
            if is_outermost and result is not None:
                is_in_history = result.info.store_history and not result.info.silent
                number = result.execution_count if is_in_history else None
                opening = result.info.raw_cell
            is_outermost = False
        elif _runs(frame, _TIME) and code.co_filename.startswith("<timed "):
            text = frame.f_locals["expr"]
        if text is not None:
            yield _cell(code.co_filename, text, number, opening, list(_line_tables(code)))


def _frames(thread: int) -> list[FrameType]:
    """Outermost first. This module's own are left out, as they would make a cycle."""
    frames, frame = [], sys._current_frames().get(thread)
    while frame is not None:
        if frame.f_globals is not globals():
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _runs(frame: FrameType, function: tuple[str, str]) -> bool:
    return frame.f_code.co_filename.endswith(function[0]) and frame.f_code.co_name == function[1]


def _cached_text(file: str) -> str | None:
    entry: Any = linecache.cache.get(file, ())
    return "".join(entry[2]) if len(entry) == 4 else None


def _line_tables(code: CodeType) -> Iterator[bytes]:
    yield code.co_linetable
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _line_tables(constant)


def _cell(
    file: str, text: str, number: int | None, opening: str, line_tables: list[bytes]
) -> dict[str, object]:
    _KEPT_ALIVE.extend(line_tables)
    texts = {"file": file, "text": text, "opening": opening}
    return {
        # The probe's JSON has no place for half of a surrogate pair.
        **{name: each.encode(errors="replace").decode() for name, each in texts.items()},
        "number": number,
        "line_tables": [id(table) for table in line_tables],
    }
