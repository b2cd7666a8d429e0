"""Giving the C heap's holes back to the system while CPU ranks compute.

glibc fits new tensors badly into the holes that old ones leave, so a rank would keep about a fifth more memory than
it ever uses. Trimming costs page faults afterwards, so it is done only when the process is about to set a new peak.
Whoever has tuned glibc's own trimming has made that choice already.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable

SLACK = 0.05  # the share by which the process may exceed the most that it has needed
LEAST_SLACK = 80 << 20  # bytes
LOOK_EVERY = 0.01  # seconds


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    tuned = "MALLOC_TRIM_THRESHOLD_" in os.environ or "trim_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    usable = not tuned and sys.platform == "linux" and os.path.exists("/proc/self/statm")
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if usable else None


def _private_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(128).split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


class Heap:
    def __init__(self) -> None:
        self._needed = 0  # the most that was left after a trim
        self._looked = 0.0

    def keep_tight(self) -> None:
        now = time.monotonic()
        if now - self._looked < LOOK_EVERY or not (trim := _malloc_trim()):
            return
        self._looked = now
        if _private_bytes() - self._needed > max(LEAST_SLACK, SLACK * self._needed):
            trim(0)
            self._needed = max(self._needed, _private_bytes())


heap = Heap()
