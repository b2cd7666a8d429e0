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


def watched() -> bool:
    return bool(observers) or _torch.profiling()


def span(kind: str, unit: Unit | None = None, nbytes: int = 0) -> contextlib.AbstractContextManager[object]:
    return _observed(kind, unit, nbytes) if observers or _torch.profiling() else _UNOBSERVED


def mark_backward(unit: Unit | None, output: object) -> None:
    """A unit's backward is no call that could be wrapped. Observers get an empty span where it begins."""

    @_torch.never_compiled
    def mark(grad: object) -> None:
        for observer in observers:
            with observer("backward", unit, 0):
                pass

    for leaf in _torch.tree_leaves(output) if observers else ():
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(mark)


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
