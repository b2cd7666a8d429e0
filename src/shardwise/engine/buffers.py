"""Memory for the results of transfers."""

from __future__ import annotations

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.engine.heap import heap

LARGE = 512 << 10  # bytes from which page faults cost more than the calls that avoid them


def fresh(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    buffer = torch.empty(shape, dtype=dtype, device=device)
    if _is_paged(buffer):
        heap.fault_in(buffer)
    return buffer


class Spares:
    """Passes large host buffers on from one gather of a round to a later one, once nobody holds them.

    Equal blocks need equal buffers, but glibc cannot fit an aligned block into the hole that an equal one has left.
    Accelerators have an allocator that can.
    """

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def take(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        for buffer in self._buffers:
            if buffer.shape == shape and buffer.dtype is dtype and _torch.is_sole_owner(buffer):
                return buffer.data
        buffer = torch.empty(shape, dtype=dtype, device=device)
        if not _is_paged(buffer):
            return buffer
        self.let_go()
        heap.fault_in(buffer)
        self._buffers.append(buffer)
        return buffer.data

    def clear(self) -> None:
        self._buffers.clear()

    def let_go(self) -> None:
        """Of those that nobody holds."""
        self._buffers = [buffer for buffer in self._buffers if not _torch.is_sole_owner(buffer)]


def _is_paged(buffer: Tensor) -> bool:
    return buffer.nbytes >= LARGE and buffer.is_cpu and type(buffer) is Tensor  # a fake tensor has no pages
