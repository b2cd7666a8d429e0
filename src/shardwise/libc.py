"""The C library's view of this process's memory, on Linux. The allocator's part needs glibc."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

_POPULATE_WRITE = 23  # Linux before 5.14 refuses it, which does no harm
_STATM = "/proc/self/statm"
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class Pages(NamedTuple):
    start: int
    nbytes: int

    @classmethod
    def within(cls, start: int, nbytes: int) -> Pages:
        """Those that lie wholly in this range."""
        skipped = -start % mmap.PAGESIZE
        return cls(start + skipped, max(0, nbytes - skipped) & -mmap.PAGESIZE)

    def resident_bytes(self) -> int:
        flags = ctypes.create_string_buffer(self.nbytes // mmap.PAGESIZE)
        return self.nbytes if _library().mincore(*self, flags) else flags.raw.count(1) * mmap.PAGESIZE

    def populate(self) -> None:
        """Map them in one call, which costs about half as much as a fault for each."""
        _library().madvise(*self, _POPULATE_WRITE)

    def discard(self) -> None:
        """Give up their private contents. They next read as zeros, or as the file that they map."""
        _library().madvise(*self, mmap.MADV_DONTNEED)


class Usage(NamedTuple):
    """Of glibc's heaps. All zero before glibc 2.33."""

    allocated: int = 0  # bytes that `malloc` has handed out and not got back
    free: int = 0
    top: int = 0  # the address from which the main heap is unused


def can_measure() -> bool:
    return os.path.exists(_STATM)


def resident_bytes() -> int:
    return _resident_and_shared()[0]


def private_bytes() -> int:
    resident, shared = _resident_and_shared()
    return resident - shared


def can_trim() -> bool:
    return sys.platform == "linux" and can_measure() and hasattr(_library(), "malloc_trim")


def trim() -> None:
    """Give every free page of the heap back to the system."""
    _library().malloc_trim(0)


def raise_trim_threshold() -> None:
    """glibc gives back the top of the heap once that is twice the largest block that it has seen freed.

    With small blocks it would do so several times a step, so show it one of the largest size that it takes note of.
    """
    _library().free(_library().malloc(31 << 20))


def usage() -> Usage:
    """This visits every free block, which on a fragmented heap takes tens of milliseconds."""
    library = _library()
    if not hasattr(library, "mallinfo2"):
        return Usage()
    info = library.mallinfo2()
    return Usage(info.uordblks + info.hblkhd, info.fordblks, library.sbrk(0) - info.keepcost)


@contextlib.contextmanager
def holes(nbytes: int, now: Usage) -> Iterator[list[Pages]]:
    """Allocate the main heap's free blocks of this size, which keeps a trim off them.

    Gives their pages, in the order in which glibc would use them. It finds none before glibc 2.33, or on a thread
    that has a heap of its own.
    """
    library = _library()
    blocks: list[int] = []
    try:
        while len(blocks) < now.free // nbytes and (block := library.malloc(nbytes)):
            if block >= now.top:  # new memory, where even a block's header can cost a huge page
                library.free(block)
                break
            blocks.append(block)
        yield [Pages.within(block, nbytes) for block in blocks]
    finally:
        for block in reversed(blocks):  # of equal holes, glibc takes the one that was freed last
            library.free(block)


def _resident_and_shared() -> tuple[int, int]:
    file = os.open(_STATM, os.O_RDONLY)
    try:
        _, resident, shared, *_ = os.read(file, 128).split()
    finally:
        os.close(file)
    return int(resident) * mmap.PAGESIZE, int(shared) * mmap.PAGESIZE


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.malloc.argtypes, library.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    library.free.argtypes, library.free.restype = [ctypes.c_void_p], None
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    library.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
    library.sbrk.argtypes, library.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    if hasattr(library, "mallinfo2"):
        library.mallinfo2.restype = _Mallinfo2
    return library
