"""Deciding when a CPU rank gives the C heap's holes back to the system.

glibc fits new tensors badly into the holes that old ones leave, so a rank would keep a fifth more memory than it
ever uses, or worse. Trimming costs page faults afterwards, so it is done only when the process is about to set a new
peak, and spares the holes that will be filled next.
Whoever has tuned glibc's own trimming has made that choice already.
"""

from __future__ import annotations

import functools
import os
import time

from torch import Tensor

from shardwise import libc

SLACK = 0.05  # the share by which the process may exceed the most that it has needed
WIDE_SLACK = 0.4  # the same where activations are large: they fill the holes again in every pass
TRANSIENT = 0.25  # they count as large when this share of a step's allocations is gone by its end
LEAST_SLACK = 64 << 20  # bytes
LOOK_EVERY = 0.01  # seconds
BLOCK = 2 << 20  # bytes; a smaller hole is never spared


class Heap:
    def __init__(self) -> None:
        self._needed = 0  # the most that was resident at a trim, holes apart
        self._allocated = 0  # the most that malloc had handed out at a trim of this step
        self._large_activations = False
        self._looked = 0.0
        self._resident = 0  # at that look
        self._steady = False  # whether it was the same at the one before

    def keep_tight(self) -> None:
        now = time.monotonic()
        if now - self._looked < LOOK_EVERY or not self._ours:
            return
        resident = libc.private_bytes()
        self._looked, self._resident, self._steady = now, resident, resident == self._resident
        if resident > self._needed + self._slack:
            self._trim()

    def end_step(self) -> None:
        """An optimizer has just stepped, so little is allocated but the model's state."""
        if self._allocated:
            self._large_activations = libc.usage().allocated < (1 - TRANSIENT) * self._allocated
            self._allocated = 0

    def fault_in(self, tensor: Tensor) -> None:
        """Map a new buffer's pages, unless the process is getting by on those that it has."""
        if self._ours and not self._steady:
            libc.Pages.within(tensor.data_ptr(), tensor.nbytes).populate()

    def _trim(self) -> None:
        usage = libc.usage()
        self._allocated = max(self._allocated, usage.allocated)
        with libc.holes(BLOCK, usage) as holes:
            libc.trim()
            sizes = [hole.resident_bytes() for hole in holes]
            resident = libc.private_bytes()
            self._needed = max(self._needed, resident - sum(sizes))
            while holes and resident > self._needed + self._slack // 2:
                holes.pop().discard()
                resident -= sizes.pop()
        # An emulated kernel may call every page resident. The next trim must still be some way off.
        self._needed = max(self._needed, libc.private_bytes() - self._slack // 2)

    @property
    def _slack(self) -> int:
        return max(LEAST_SLACK, int((WIDE_SLACK if self._large_activations else SLACK) * self._needed))

    @functools.cached_property
    def _ours(self) -> bool:
        """Whether looking after the heap is left to the engine."""
        tuned = "MALLOC_TRIM_THRESHOLD_" in os.environ or "trim_threshold" in os.environ.get("GLIBC_TUNABLES", "")
        if tuned or not libc.can_trim():
            return False
        libc.raise_trim_threshold()
        return True


heap = Heap()
