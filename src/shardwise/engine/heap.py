"""Giving the C heap's holes back to the system while CPU ranks compute.

glibc fits new tensors badly into the holes that old ones leave, so a rank would keep about a fifth more memory than
it ever uses. Trimming costs page faults afterwards, so it is done only when the process is about to set a new peak.
Whoever has tuned glibc's own trimming has made that choice already.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import time
from collections.abc import Callable

from torch import Tensor

SLACK = 0.05  # the share by which the process may exceed the most that it has needed
LEAST_SLACK = 80 << 20  # bytes
LOOK_EVERY = 0.01  # seconds
_POPULATE_WRITE = 23  # Linux before 5.14 refuses it, which does no harm


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    tuned = "MALLOC_TRIM_THRESHOLD_" in os.environ or "trim_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    usable = not tuned and sys.platform == "linux" and os.path.exists("/proc/self/statm")
    trim = getattr(_libc(), "malloc_trim", None) if usable else None
    if trim:
        # glibc gives back the top of the heap once that is twice the largest block that it has seen freed. With small
        # blocks it would do so several times a step, so it is shown one of the largest size that it takes note of.
        _libc().free(ctypes.c_void_p(_libc().malloc(ctypes.c_size_t(31 << 20))))
    return trim


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


def fault_in(tensor: Tensor) -> None:
    """Map a new buffer's pages in one call, which costs about half as much as a fault for each."""
    if _malloc_trim():
        start = tensor.data_ptr() & -mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), _POPULATE_WRITE)


def _private_bytes() -> int:
    file = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        _, resident, shared, *_ = os.read(file, 128).split()
    finally:
        os.close(file)
    return (int(resident) - int(shared)) * mmap.PAGESIZE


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
