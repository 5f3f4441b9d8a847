"""Tells the probe what `torch.compile` does. It imports nothing of the compiler's.

Torch enters `torch._guards.compile_context` around each compilation, forward or backward, and a
wrapper stands in for that. Dynamo's own callbacks would not do: `torch._dynamo.reset` drops them,
and depending on the version they miss the recompile limit or the backward graph. The wrapper is
off the stack while the compiler works, and only reads what that leaves behind.

The messages are variants of `Message` in `src/probe/compiler/messages.rs`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from .native import Library

_DYNAMO = "torch._dynamo.convert_frame"
_AUTOGRAD = "torch._functorch._aot_autograd.runtime_wrappers"

_MAX_GUARDS = 8
_MAX_LINES = 64
_MAX_WRAPPERS = 16
# Lines that are this close count as one stretch.
_MAX_GAP = 4

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+")
_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_LIMIT = re.compile(r"(recompile|cache[_ ]?size)[_ ]?limit", re.IGNORECASE)

_Json = dict[str, Any]
_Manager = contextlib.AbstractContextManager[Any]

_library: Library
_torch: Any
# Its `compilation` is the one that the thread is in.
_thread = threading.local()


def watch(torch: Any, library: Library) -> bool:
    """Returns whether compilations will be seen."""
    global _library, _torch
    _library, _torch = library, torch
    try:
        guards = sys.modules["torch._guards"]
        original = guards.compile_context
        wrapper = _wrap_compile_context(original)
        for function in (wrapper, _observe.__wrapped__):  # type: ignore[attr-defined]
            _hide_from_dynamo(function)
    except Exception:
        return False
    for module in (guards, sys.modules.get(_DYNAMO), sys.modules.get(_AUTOGRAD)):
        if getattr(module, "compile_context", None) is original:
            vars(module)["compile_context"] = wrapper
    return True


def tell_the_past(library: Library) -> None:
    """After an attach, passes on what Dynamo has kept of its earlier work."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils is None:
        return
    with contextlib.suppress(Exception):
        breaks = [_graph_break(it.reason, it.user_stack) for it in list(utils.graph_break_reasons)]
        library.tell("compiler", {"earlier_breaks": breaks})
        for metrics in utils.get_compilation_metrics():
            if getattr(metrics, "co_name", None):
                library.tell("compiler", {"earlier": _from_metrics(metrics)})


def _hide_from_dynamo(function: Callable[..., Any]) -> None:
    frames = _torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)


def _wrap_compile_context(original: Callable[[Any], _Manager]) -> Callable[[Any], _Manager]:
    @functools.wraps(original)
    def compile_context(context: Any) -> _Manager:
        caller = sys._getframe(1)
        module = caller.f_globals.get("__name__")
        is_forward = module == _DYNAMO and caller.f_code.co_name == "_compile"
        # One inside another, as for `torch.cond`, is a part of that.
        if (is_forward or module == _AUTOGRAD) and getattr(_thread, "compilation", None) is None:
            return _observe(original(context), context, caller if is_forward else None)
        return original(context)

    return compile_context


@contextlib.contextmanager
def _observe(original: _Manager, context: Any, caller: FrameType | None) -> Iterator[Any]:
    # A backward graph may be compiled while Dynamo looks at every new frame.
    set_callback = _torch._C._dynamo.eval_frame.set_eval_frame
    with original as entered:
        callback = set_callback(None)
        try:
            _thread.compilation = compilation = _Compilation(context, caller)
            compilation.begin()
            set_callback(callback)
            try:
                yield entered
            except BaseException as error:
                set_callback(None)
                compilation.end(error)
                raise
            set_callback(None)
            compilation.end(None)
        finally:
            # After a `KeyboardInterrupt` above, too, the thread's ops are the program's again.
            try:
                _thread.compilation = None
                _library.tell("compiler", "left")
            finally:
                set_callback(callback)


def _wrap_tracing(original: Callable[[Any], _Manager]) -> Callable[[Any], _Manager]:
    @contextlib.contextmanager
    def observe(context: Any, compilation: _Compilation, caller: FrameType) -> Iterator[Any]:
        with original(context) as entered:
            try:
                yield entered
            except Exception as error:
                with contextlib.suppress(Exception):
                    compilation.note_failed_attempt(error, caller.f_locals["tracer"])
                raise
            compilation.is_given_up = False
            with contextlib.suppress(Exception):
                compilation.lines = _lines(caller.f_locals["tracer"].output.graph)

    @functools.wraps(original)
    def tracing(context: Any) -> _Manager:
        compilation = getattr(_thread, "compilation", None)
        if compilation is None:
            return original(context)
        return observe(context, compilation, sys._getframe(1))

    _hide_from_dynamo(tracing)
    vars(tracing)["_is_dltops"] = True
    return tracing


class _Compilation:
    """`caller` is the frame of Dynamo's `_compile`. A backward graph has none."""

    def __init__(self, context: Any, caller: FrameType | None) -> None:
        self.context, self.caller = context, caller
        self.lines: list[_Json] = []
        # What stopped the latest attempt to trace, and whether Dynamo then gave the function up.
        self.obstacle: _Json | None = None
        self.is_given_up = False
        # How much Dynamo's lists held before.
        self.breaks_before = 0
        self.failures_before: dict[object, int] = {}

    def begin(self) -> None:
        _library.tell("compiler", "entered")
        if self.caller is None:
            return
        with contextlib.suppress(Exception):
            utils, names = sys.modules["torch._dynamo.utils"], self.caller.f_globals
            self.breaks_before = len(utils.graph_break_reasons)
            self.failures_before = {code: len(it) for code, it in utils.guard_failures.items()}
            # Dynamo enters this around each attempt to trace, and keeps no graph afterwards.
            if not hasattr(names["tracing"], "_is_dltops"):
                names["tracing"] = _wrap_tracing(names["tracing"])

    def note_failed_attempt(self, error: Exception, tracer: Any) -> None:
        causes: list[Any] = [error, error.__cause__, error.__context__]
        cause = next((it for it in causes if it and _is(it, "Unsupported")), None)
        self.is_given_up = "graph break" in str(error).lower() and _is(error, "SkipFrame")
        if cause is not None:
            self.obstacle = _graph_break(str(cause), cause.real_stack)
        elif self.is_given_up:
            self.obstacle = _graph_break("generic_jump", [tracer.frame_summary()])

    def end(self, error: BaseException | None) -> None:
        try:
            message = self._backward(error) if self.caller is None else self._forward(error)
        except Exception:
            message = "unreadable"
        _library.tell("compiler", message)

    def _backward(self, error: BaseException | None) -> object:
        outcome = "compiled" if error is None else "failed"
        return {"backward": {"id": _id(self.context.compile_id), "outcome": outcome}}

    def _forward(self, error: BaseException | None) -> object:
        assert self.caller is not None
        dynamo, variables = _torch._dynamo, self.caller.f_locals
        code, result = variables["code"], variables.get("guarded_code")
        guards = dynamo.utils.guard_failures.get(code, [])[self.failures_before.get(code, 0) :]
        if not guards and variables.get("recompile_reason"):
            # The object that a guard was about has been freed.
            guards = [variables["recompile_reason"]]

        breaks = []
        for each in dynamo.utils.graph_break_reasons[self.breaks_before :]:
            # This one names the line from which Dynamo went on, and no reason.
            is_vague = each.reason == "step_unsupported" and self.obstacle
            breaks.append(self.obstacle if is_vague else _graph_break(each.reason, each.user_stack))
        function = _place(code.co_filename, code.co_firstlineno, code.co_name)
        if error is None:
            outcome = "skipped" if getattr(result, "guarded_code", result) is None else "compiled"
            if self.is_given_up and self.obstacle:
                breaks = [{**self.obstacle, "skipped": function["function"]}]
        elif variables["one_graph"] or not _is(error, "Unsupported"):
            outcome, breaks = "failed", []
        elif _is_limit(str(error)):
            outcome = "limit"
        else:
            outcome = "skipped"
            obstacle = _graph_break(str(error), getattr(error, "real_stack", None) or [])
            breaks = [{**obstacle, "skipped": function["function"]}]

        is_resumed = function["function"] != code.co_name
        if not breaks and not is_resumed:
            # With a break, Dynamo goes on to compile the wrapped function as a region of its own.
            code = _behind_wrappers(code, variables["locals"])
        config = dynamo.config
        forward = {
            "id": _id(self.context.compile_id),
            "function": _place(code.co_filename, code.co_firstlineno, code.co_name),
            "is_resumed": is_resumed,
            "is_static": config.assume_static_by_default and not config.automatic_dynamic_shapes,
            "outcome": outcome,
            "guards": [_text(guard) for guard in guards[:_MAX_GUARDS]],
            "breaks": breaks,
            "lines": self.lines if outcome == "compiled" else [],
        }
        return {"forward": forward}


def _from_metrics(metrics: Any) -> _Json:
    failure, guard = metrics.fail_reason, getattr(metrics, "recompile_reason", None)
    if failure and _is_limit(failure):
        outcome = "limit"
    else:
        outcome = "compiled" if metrics.has_guarded_code else "skipped"
    function = _place(metrics.co_filename, metrics.co_firstlineno, metrics.co_name)
    return {
        "id": _id(metrics.compile_id),
        "function": function,
        "is_resumed": function["function"] != metrics.co_name,
        "outcome": outcome,
        "guards": [_text(guard)] if guard else [],
        "duration_ns": int((metrics.entire_frame_compile_time_s or 0) * 1e9),
    }


def _behind_wrappers(code: CodeType, variables: dict[str, object]) -> CodeType:
    """The function that a decorator's wrapper passes all its arguments on to, or else `code`."""
    takes_all = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    kinds = (FunctionType, MethodType, _torch.nn.Module)
    captured = [variables.get(name) for name in code.co_freevars]
    callees: list[Any] = [it for it in captured if issubclass(type(it), kinds)]
    if code.co_flags & takes_all != takes_all or code.co_argcount > 1 or len(callees) != 1:
        return code
    callee = callees[0]
    if type(callee) is MethodType:
        callee = callee.__func__
    elif type(callee) is not FunctionType:
        callee = inspect.getattr_static(callee, "forward")
    for _ in range(_MAX_WRAPPERS):
        if type(callee) is FunctionType:
            code, callee = callee.__code__, vars(callee).get("__wrapped__")
    return code


def _lines(graph: Any) -> list[_Json]:
    """The stretches of lines outside torch that a graph's nodes were traced through."""
    torch_folder = os.path.dirname(_torch.__file__) + os.sep
    by_function: dict[tuple[str, str], set[int]] = {}
    for trace in dict.fromkeys(node.meta.get("stack_trace") for node in graph.nodes):
        for file, line, function in _FRAME.findall(trace or ""):
            if not file.startswith(torch_folder):
                by_function.setdefault((file, function), set()).add(int(line))
    stretches: list[_Json] = []
    for (file, function), lines in by_function.items():
        last = None
        for line in sorted(lines):
            if last is None or line - last > _MAX_GAP:
                stretches.append({"first": _place(file, line, function)})
            stretches[-1]["last_line"] = last = line
    return stretches[:_MAX_LINES]


def _graph_break(reason: str, stack: Iterable[Any]) -> _Json:
    frames = [_place(frame.filename, frame.lineno, frame.name) for frame in stack]
    return {"reason": _text(reason), "frames": frames}


def _place(file: str, line: int | None, function: str) -> _Json:
    resumed = _RESUMED.fullmatch(function)
    name = resumed[1] if resumed else function
    return {"file": _text(file), "line": line or 0, "function": _text(name)}


def _id(compile_id: object) -> list[int]:
    """The frame and its version, from `0/1`."""
    return [int(part) for part in str(compile_id).split("/")[-2:]]


def _is(error: BaseException, name: str) -> bool:
    return any(each.__name__ == name for each in type(error).__mro__)


def _is_limit(message: str) -> bool:
    return _LIMIT.search(message.partition("\n")[0]) is not None


def _text(text: str) -> str:
    """The probe's JSON has no place for half of a surrogate pair."""
    return text[:4096].encode(errors="replace").decode()
