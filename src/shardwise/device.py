"""Devices, streams and pinned memory, for any device type. No other file knows one accelerator from another."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch, libc
from shardwise.errors import ShardingError

CPU = torch.device("cpu")
_AS_IT_IS = contextlib.nullcontext()


def accelerator_type() -> str | None:
    """The type of this machine's accelerators, if it has any that torch can run collectives on."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or torch.distributed.Backend.default_device_backend_map.get(found.type, "gloo") == "gloo":
        return None
    return found.type


def claim(device: torch.device) -> torch.device:
    """Make `device` the current one. Without an index, it is the one that belongs to this rank."""
    if device.type == "cpu":
        return CPU
    module = torch.get_device_module(device.type)
    index = device.index
    if index is None:
        index = _bound_index(device.type)
    if index is None:  # device 0 is current by default, so only another one shows that the user has chosen
        index = module.current_device() or _own_index(device.type, module.device_count())
    module.set_device(index)
    return torch.device(device.type, index)


def _bound_index(kind: str) -> int | None:
    """Of the `device_id` that the user gave to `init_process_group`."""
    world = torch.distributed.group.WORLD
    bound = world and world.bound_device_id
    return bound.index if bound and bound.type == kind else None


def _own_index(kind: str, count: int) -> int:
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", "0"))
    if count == 0:
        raise ShardingError(f"This machine has no {kind} device. Pass device='cpu'.")
    if "LOCAL_RANK" not in os.environ or count == 1:  # a launcher may show each rank its own device alone
        return rank % count
    index = int(os.environ["LOCAL_RANK"])
    if index >= count:
        raise ShardingError(f"Local rank {index} has no device: this host has {count}. Start at most {count} ranks.")
    return index


@functools.cache
def _can_pin(kind: str) -> bool:
    try:
        return kind != "cpu" and torch.empty(1, device=CPU, pin_memory=True).is_pinned()
    except RuntimeError:
        return False


def host_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can copy to and from while it computes."""
    return torch.empty(shape, dtype=dtype, device=CPU, pin_memory=_can_pin(device.type))


class Lane:
    """Where communication runs beside the computation. A device without streams does each thing as it is asked."""

    has_stream = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Queue the block's work on the lane, behind all that the current stream has been given so far."""
        yield

    def mark(self) -> Any:
        """The point that the lane's queue has reached."""

    def wait(self, mark: Any) -> None:
        """Hold the current stream's later work until the lane has passed `mark`. The host goes on."""

    def block(self, mark: Any) -> None:
        """Hold the host until the lane has passed `mark`."""

    # A model may compute on several streams. Memory belongs to the one that was current when it was allocated.

    def current(self) -> Any:
        """The current stream."""

    def on(self, stream: Any) -> contextlib.AbstractContextManager[object]:
        """Make `stream` the current one."""
        return _AS_IT_IS

    def lend(self, tensors: object, owner: Any) -> None:
        """Let the current stream use tensors, in any plain container, that are ready on `owner` and belong to it."""


class StreamLane(Lane):
    """A side stream.

    The rule that keeps memory safe without `record_stream`: whatever the lane reads or writes is either allocated
    inside `running`, and used nowhere else, or kept alive until the stream that it belongs to has called `wait`.
    Only `lend`, which a model that computes on one stream never needs, leaves the timing to the allocator.
    """

    has_stream = True

    def __init__(self, streams: Any, device: torch.device) -> None:
        self._streams = streams  # torch.cuda, torch.xpu, ...
        self._device = device
        self._stream = streams.Stream(device, priority=-1)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._stream.wait_stream(self.current())
        with self._streams.stream(self._stream):
            yield

    def mark(self) -> Any:
        return self._stream.record_event()

    def wait(self, mark: Any) -> None:
        self.current().wait_event(mark)

    def block(self, mark: Any) -> None:
        mark.synchronize()

    def current(self) -> Any:
        return self._streams.current_stream(self._device)

    def on(self, stream: Any) -> contextlib.AbstractContextManager[object]:
        return _AS_IT_IS if stream == self.current() else self._streams.stream(stream)

    def lend(self, tensors: object, owner: Any) -> None:
        if (borrower := self.current()) != owner:
            borrower.wait_stream(owner)
            for tensor in _torch.tree_leaves(tensors):
                if not tensor.is_cpu:
                    (_torch.local_of(tensor) if isinstance(tensor, DTensor) else tensor).record_stream(borrower)


def new_lane(device: torch.device) -> Lane:
    streams = torch.get_device_module(device.type)
    if getattr(streams, "Stream", torch.cpu.Stream) is torch.cpu.Stream:
        return Lane()
    return StreamLane(streams, device)


class Clock:
    """Tells the time as the device's work sees it. Without streams that is the host's time."""

    def stamp(self) -> Any:
        return time.perf_counter()

    def between(self, earlier: Any, later: Any) -> float:
        """Seconds. It may wait until the device has reached `later`."""
        return float(later - earlier)


class StreamClock(Clock):
    """A stamp is an event on the current stream, so taking one does not hold the host."""

    def __init__(self, streams: Any, device: torch.device) -> None:
        self._streams = streams
        self._device = device

    def stamp(self) -> Any:
        event = self._streams.Event(enable_timing=True)
        event.record(self._streams.current_stream(self._device))
        return event

    def between(self, earlier: Any, later: Any) -> float:
        earlier.synchronize()
        later.synchronize()
        return max(float(earlier.elapsed_time(later)), 0) / 1000


def new_clock(device: torch.device) -> Clock:
    streams = torch.get_device_module(device.type)
    return StreamClock(streams, device) if hasattr(getattr(streams, "Event", None), "elapsed_time") else Clock()


def memory_gauge(device: torch.device) -> tuple[str, Callable[[], int]]:
    """What can be known of the memory in use there, in words, and a function that reads it in bytes."""
    module = torch.get_device_module(device.type)
    if hasattr(module, "memory_allocated"):
        return "tensors on the device", lambda: int(module.memory_allocated(device))
    if libc.can_measure():
        return "resident memory of the process", libc.resident_bytes
    return "not available on this system", lambda: 0
