"""When a CPU rank gives the C heap's holes back to the system.

glibc fits new tensors badly into the holes that old ones leave, so a rank would keep about a fifth more memory than
it ever uses. Trimming costs page faults afterwards, so it is done only when the process is about to set a new peak,
and spares the holes that will be filled next. Whoever has tuned glibc's own trimming has made that choice already.
"""

from __future__ import annotations

import functools
import os
import time

from torch import Tensor

from shardwise import libc

SLACK = 0.05  # the share by which the process may exceed the most that it has needed
LEAST_SLACK = 64 << 20  # bytes
LOOK_EVERY = 0.01  # seconds
BLOCK = 2 << 20  # bytes; a smaller hole is never spared


class Heap:
    def __init__(self) -> None:
        self._needed = 0  # the most that was resident at a trim, holes apart
        self._looked = 0.0

    def keep_tight(self) -> None:
        now = time.monotonic()
        if now - self._looked < LOOK_EVERY or not self._ours:
            return
        self._looked = now
        if libc.private_bytes() > self._needed + self._slack:
            self._trim()

    def fault_in(self, tensor: Tensor) -> None:
        if self._ours:
            libc.Pages.within(tensor.data_ptr(), tensor.nbytes).populate()

    def _trim(self) -> None:
        with libc.holes(BLOCK) as holes:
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
        return max(LEAST_SLACK, int(SLACK * self._needed))

    @functools.cached_property
    def _ours(self) -> bool:
        """Whether looking after the heap is left to the engine."""
        tuned = "MALLOC_TRIM_THRESHOLD_" in os.environ or "trim_threshold" in os.environ.get("GLIBC_TUNABLES", "")
        if tuned or not libc.can_trim():
            return False
        libc.raise_trim_threshold()
        return True


heap = Heap()
