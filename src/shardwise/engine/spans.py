"""Named stretches of the engine's time, for `torch.profiler` and for whoever else observes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from shardwise import _torch

if TYPE_CHECKING:
    from shardwise.engine.unit import Unit

# Each is called with a span's kind, unit and bytes, and gives a context that is held around it.
Observer = Callable[[str, "Unit | None", int], contextlib.AbstractContextManager[object]]
observers: list[Observer] = []

_UNOBSERVED = contextlib.nullcontext()


def span(kind: str, unit: Unit | None = None, nbytes: int = 0) -> contextlib.AbstractContextManager[object]:
    return _observed(kind, unit, nbytes) if observers or _torch.profiling() else _UNOBSERVED


@contextlib.contextmanager
def _observed(kind: str, unit: Unit | None, nbytes: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _torch.profiling():
            stack.enter_context(
                torch.profiler.record_function(f"shardwise: {kind} {unit.name if unit else ''}".strip())
            )
        for observer in observers:
            stack.enter_context(observer(kind, unit, nbytes))
        yield
