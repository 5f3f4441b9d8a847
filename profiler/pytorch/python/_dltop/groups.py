"""Tells the probe of each process group of `torch.distributed`, as it is made.

Torch calls one of two small helpers of its own once a group is whole, and a wrapper stands in for
each. Neither is on the stack while ranks wait for each other.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from .native import Library

_MODULE = "torch.distributed.distributed_c10d"
_HELPERS = ("_is_barrier_after_init", "_register_pg_in_world")

_told: weakref.WeakSet[Any] = weakref.WeakSet()


def watch(torch: Any, library: Library) -> bool:
    """Returns whether collectives will be seen. A torch that has none hides none."""
    module = sys.modules.get(_MODULE)
    if module is None:
        return True

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def helper(*arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            tell(torch, library, is_new=True)
            return result

        return helper

    helpers = {name: wrap(vars(module)[name]) for name in _HELPERS if name in vars(module)}
    vars(module).update(helpers)
    return bool(helpers)


def tell(torch: Any, library: Library, *, is_new: bool) -> None:
    """Describes the groups that the probe does not know. A group that `is_new` has made no call."""
    with contextlib.suppress(Exception):
        module = sys.modules[_MODULE]
        for group, ranks in list(module._world.pg_group_ranks.items()):
            if isinstance(group, module.ProcessGroup) and group not in _told:
                _told.add(group)
                # A group that is written in Python has no backend.
                with contextlib.suppress(Exception):
                    _describe(torch, library, group, sorted(ranks, key=ranks.get), is_new)


def _describe(torch: Any, library: Library, group: Any, members: list[int], is_new: bool) -> None:
    for device in group._device_types:
        backend = group._get_backend(device)
        request = {
            "wrapper": id(backend),
            "torch_libraries": os.path.join(os.path.dirname(torch.__file__), "lib"),
            "group": {
                "name": group.group_name,
                "description": getattr(group, "group_desc", ""),
                "backend": backend.name(),
                "members": members,
                "rank": members[group.rank()],
                "job": _job(),
                "is_new": is_new,
            },
        }
        library.calibrate("watch_backend", request)


def _job() -> int:
    """Machines may name the store's host and folder differently, but not its port or its file."""
    store = sys.modules[_MODULE]._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    place = getattr(store, "port", None) or os.path.basename(getattr(store, "path", ""))
    return zlib.crc32(str(place).encode(errors="replace"))
