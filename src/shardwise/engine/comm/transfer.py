"""What all-gathers and reduce-scatters have in common: a launch on a side stream, and a wait for the result."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor

from shardwise import _torch
from shardwise.device import CommStream
from shardwise.engine.params import Unit
from shardwise.transport.c10d import Wait

T = TypeVar("T")


class Transfer(Generic[T]):
    """A collective in flight.

    Stream invariant: a subclass allocates its results in `__init__`, on the compute stream, and keeps them and its
    inputs alive until `result` has made that stream wait. What it allocates in `_start` belongs to the side stream.
    """

    kind: str

    def __init__(self, unit: Unit, stream: CommStream) -> None:
        self.unit, self._stream = unit, stream
        self._owner = stream.current()  # the stream that the results' memory belongs to
        self._wait: Wait | None = None
        self._mark: Any = None
        self._result: T | None = None

    def _start(self) -> Wait:
        raise NotImplementedError

    def _collect(self) -> T:
        raise NotImplementedError

    def _launch(self, nbytes: int) -> None:
        try:
            with self.unit.mesh.spans.span(self.kind, self.unit, nbytes), self._watched(), self._stream.running():
                self._wait = self._start()
                if self._stream.is_async:  # waiting does not block the host there, so it can be queued now
                    self._wait()
                    self._wait, self._mark = None, self._stream.mark()
        except BaseException:  # such as out of memory: work that is queued uses buffers that are about to be freed
            self._stream.wait(self._stream.mark())
            raise

    def result(self) -> T:
        if self._result is None:
            span = self.unit.mesh.spans.span(f"wait for {self.kind}", self.unit)
            with span, self._watched(), self._stream.on(self._owner):
                if self._wait:
                    self._wait()
                    self._wait = None
                self._stream.wait(self._mark)
                self._result = self._collect()
        self._stream.lend(self._result, self._owner)
        return self._result

    def _watched(self) -> Any:
        return self.unit.mesh.rank_group.watchdog.waiting(f"{self.kind} {self.unit.name}")


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each (target, source) without blocking the host, in one kernel where they share a device."""
    targets, sources = [], []
    for target, source in pairs:
        if target.device == source.device:
            targets.append(target)
            sources.append(source)
        elif target.dtype is source.dtype:
            target.copy_(source, non_blocking=True)
        else:  # in one call, torch would convert on the host, into memory that is not pinned
            target.copy_(source.to(target.device, non_blocking=True))
    if targets:
        _torch.copy_each(targets, sources)
