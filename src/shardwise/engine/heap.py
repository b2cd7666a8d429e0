"""Giving the C heap's holes back to the system while CPU ranks compute.

glibc fits new tensors badly into the holes that old ones leave, so a rank would keep about a fifth more memory than
it ever uses. Trimming costs page faults afterwards, so it is done only when the process is about to set a new peak,
and spares the holes that will be filled next. Whoever has tuned glibc's own trimming has made that choice already.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator

from torch import Tensor

SLACK = 0.05  # the share by which the process may exceed the most that it has needed
LEAST_SLACK = 80 << 20  # bytes
LOOK_EVERY = 0.01  # seconds
BLOCK = 2 << 20  # bytes; a smaller hole is never spared
_POPULATE_WRITE = 23  # Linux before 5.14 refuses it, which does no harm


class _Totals(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("others", ctypes.c_size_t * 8), ("free_bytes", ctypes.c_size_t), ("top_bytes", ctypes.c_size_t))


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    tuned = "MALLOC_TRIM_THRESHOLD_" in os.environ or "trim_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    usable = not tuned and sys.platform == "linux" and os.path.exists("/proc/self/statm")
    trim = getattr(_libc(), "malloc_trim", None) if usable else None
    if trim:
        # glibc gives back the top of the heap once that is twice the largest block that it has seen freed. With small
        # blocks it would do so several times a step, so it is shown one of the largest size that it takes note of.
        _libc().free(_libc().malloc(31 << 20))
    return trim


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def _advise(start: int, nbytes: int, advice: int) -> None:
    """Of the pages that lie wholly in this range."""
    first, end = -(-start // mmap.PAGESIZE), (start + nbytes) // mmap.PAGESIZE
    if first < end:
        _libc().madvise(first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE, advice)


def fault_in(tensor: Tensor) -> None:
    """Map a new buffer's pages in one call, which costs about half as much as a fault for each."""
    if _malloc_trim():
        _advise(tensor.data_ptr(), tensor.nbytes, _POPULATE_WRITE)


def _private_bytes() -> int:
    file = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        _, resident, shared, *_ = os.read(file, 128).split()
    finally:
        os.close(file)
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def _free_bytes() -> int:
    totals = getattr(_libc(), "mallinfo2", None)
    if totals is None:  # before glibc 2.33, where no hole is spared then
        return 0
    totals.restype = _Totals
    return int(totals().free_bytes)


@contextlib.contextmanager
def _large_holes() -> Iterator[list[int]]:
    """Allocate them, in blocks, which keeps a trim off them. They come in the order in which glibc would use them."""
    blocks: list[int] = []
    try:
        for _ in range(_free_bytes() // BLOCK):
            if not (block := _libc().malloc(BLOCK)):
                break
            blocks.append(block)
        yield blocks
    finally:
        for block in reversed(blocks):  # of equal holes, glibc takes the one that was freed last
            _libc().free(block)


class Heap:
    def __init__(self) -> None:
        self._needed = 0  # the most that was left with every hole given back
        self._looked = 0.0

    def keep_tight(self) -> None:
        now = time.monotonic()
        if now - self._looked < LOOK_EVERY or not (trim := _malloc_trim()):
            return
        self._looked = now
        slack = max(LEAST_SLACK, SLACK * self._needed)
        if _private_bytes() <= self._needed + slack:
            return
        with _large_holes() as blocks:
            trim(0)
            for block in reversed(blocks):
                if _private_bytes() <= self._needed + slack / 2:
                    return
                _advise(block, BLOCK, mmap.MADV_DONTNEED)
        if (left := _private_bytes()) > self._needed + slack / 2:
            self._needed = left


heap = Heap()
