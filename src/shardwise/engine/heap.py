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
LEAST_SLACK = 64 << 20  # bytes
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
    libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    if hasattr(libc, "mallinfo2"):
        libc.mallinfo2.restype = _Totals
    return libc


def _pages(start: int, nbytes: int) -> tuple[int, int]:
    """The start and the length of the pages that lie wholly in this range."""
    skipped = -start % mmap.PAGESIZE
    return start + skipped, max(0, nbytes - skipped) & -mmap.PAGESIZE


def _resident_bytes(start: int, nbytes: int) -> int:
    flags = ctypes.create_string_buffer(nbytes // mmap.PAGESIZE)
    return nbytes if _libc().mincore(start, nbytes, flags) else flags.raw.count(1) * mmap.PAGESIZE


def fault_in(tensor: Tensor) -> None:
    """Map a new buffer's pages in one call, which costs about half as much as a fault for each."""
    if _malloc_trim():
        _libc().madvise(*_pages(tensor.data_ptr(), tensor.nbytes), _POPULATE_WRITE)


def _private_bytes() -> int:
    file = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        _, resident, shared, *_ = os.read(file, 128).split()
    finally:
        os.close(file)
    return (int(resident) - int(shared)) * mmap.PAGESIZE


@contextlib.contextmanager
def _large_holes() -> Iterator[list[tuple[int, int]]]:
    """Allocate them, which keeps a trim off them. Gives their pages, in the order in which glibc would use them."""
    libc = _libc()
    totals = libc.mallinfo2() if hasattr(libc, "mallinfo2") else _Totals()  # before glibc 2.33, no hole is spared
    top = libc.sbrk(0) - totals.top_bytes
    blocks: list[int] = []
    try:
        while len(blocks) < totals.free_bytes // BLOCK and (block := libc.malloc(BLOCK)):
            if block >= top:  # new memory, where even a block's header can cost a huge page
                libc.free(block)
                break
            blocks.append(block)
        yield [_pages(block, BLOCK) for block in blocks]
    finally:
        for block in reversed(blocks):  # of equal holes, glibc takes the one that was freed last
            libc.free(block)


class Heap:
    def __init__(self) -> None:
        self._needed = 0  # the most that was resident at a trim, holes apart
        self._looked = 0.0

    def keep_tight(self) -> None:
        now = time.monotonic()
        if now - self._looked < LOOK_EVERY or not (trim := _malloc_trim()):
            return
        self._looked = now
        if _private_bytes() <= self._needed + self._slack:
            return
        with _large_holes() as holes:
            trim(0)
            sizes = [_resident_bytes(*hole) for hole in holes]
            resident = _private_bytes()
            self._needed = max(self._needed, resident - sum(sizes))
            while holes and resident > self._needed + self._slack // 2:
                _libc().madvise(*holes.pop(), mmap.MADV_DONTNEED)
                resident -= sizes.pop()
        # An emulated kernel may call every page resident. The next trim must still be some way off.
        self._needed = max(self._needed, _private_bytes() - self._slack // 2)

    @property
    def _slack(self) -> int:
        return max(LEAST_SLACK, int(SLACK * self._needed))


heap = Heap()
