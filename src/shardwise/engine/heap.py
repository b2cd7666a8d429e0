"""Giving the C heap's holes back to the system while a CPU backward runs.

Backward frees activations as it makes gradients, but glibc cannot fit the larger gradients into the holes, so a
rank would keep the memory of both. Trimming lowers the peak by about a tenth and costs page faults; whoever has
tuned glibc's own trimming has made that choice already.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable

EVERY = 40 << 20  # bytes of new gradients between trims


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    tuned = "MALLOC_TRIM_THRESHOLD_" in os.environ or "trim_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    return None if tuned or sys.platform != "linux" else getattr(ctypes.CDLL(None), "malloc_trim", None)


class Heap:
    def __init__(self) -> None:
        self._grown = 0

    def grew(self, nbytes: int) -> None:
        self._grown += nbytes
        if self._grown >= EVERY and (trim := _malloc_trim()):
            self._grown = 0
            trim(0)
