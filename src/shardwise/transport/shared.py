"""Shared memory, for the CPU ranks of one Linux host.

The memory is anonymous (`memfd_create`) and the ranks open it through `/proc`. So it has no name that could stay
behind, is not limited by the size of `/dev/shm`, and goes when the last rank lets go of it or dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import mmap
import os
import select
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.transport.c10d import PointToPoint, Wait
from shardwise.transport.links import host_identity
from shardwise.transport.team import Team

ALIGN = 64
_SIGNAL = struct.Struct("qq")  # the descriptor and the size of the memory that holds a reduce


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGN) * ALIGN


class Mapping:
    """One piece of shared memory, mapped twice.

    Shards are written through one map. Whole weights are read through the other, which is copy-on-write, so that
    a forward that writes to a weight cannot damage any rank's shard before it is refused.
    """

    def __init__(self, path: str, nbytes: int) -> None:
        self._writable = torch.UntypedStorage.from_file(path, True, nbytes)
        self._guarded = torch.UntypedStorage.from_file(path, False, nbytes)

    def tensor(self, offset: int, shape: Sequence[int], dtype: torch.dtype, *, writable: bool) -> Tensor:
        """A tensor with a storage of its own, so that saving or copying it takes its bytes alone."""
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        storage: torch.UntypedStorage = (self._writable if writable else self._guarded)[offset : offset + nbytes]
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape).data

    def discard_stray_writes(self) -> None:
        start, length = ctypes.c_void_p(self._guarded.data_ptr()), ctypes.c_size_t(self._guarded.nbytes())
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)


class SharedMemory(PointToPoint):
    """A gather is a view of a `Mapping`. In a reduce, each rank posts the others' rows in an outbox of its own.

    Two outboxes take turns, and need no acknowledgement as long as every rank waits for one reduce before it
    launches the next: whoever has launched reduce n has then read reduce n - 1. Signals are writes to pipes,
    which order memory on any processor and let a waiting rank sleep.
    """

    name = "shared memory"
    pack_below = 32 << 10

    def __init__(self, team: Team, group: dist.ProcessGroup) -> None:
        super().__init__(group, team.backend)
        self._team = team
        self._members = [team.ranks.index(rank) for rank in dist.get_process_group_ranks(group)]
        self._turn = 0
        self._outboxes: list[tuple[io.FileIO, Tensor] | None] = [None, None]
        self._inboxes: dict[tuple[int, int], tuple[int, Tensor]] = {}  # by peer and turn
        self._pids: list[int] = []
        self._listen: dict[int, io.FileIO] = {}
        self._signal: dict[int, io.FileIO] = {}
        self._aborted = False

    @classmethod
    def connect(cls, team: Team, group: dist.ProcessGroup) -> SharedMemory | None:
        """A collective call of the team. Gives None on all its ranks unless each can share with all its group."""
        self = cls(team, group)
        with contextlib.ExitStack() as stack:
            ends: dict[int, int] = {}
            with contextlib.suppress(OSError):
                for peer in self.peers:
                    read, ends[peer] = os.pipe()
                    self._listen[peer] = io.FileIO(read, "r")
                    stack.callback(os.close, ends[peer])
            hosts, self._pids, doors = map(list, zip(*self._share((host_identity(), os.getpid(), ends)), strict=True))
            if len(set(hosts)) == 1 and hasattr(os, "memfd_create"):
                with contextlib.suppress(OSError, KeyError):
                    self._signal = {
                        peer: io.FileIO(self._path(peer, doors[peer][self.rank]), "w") for peer in self.peers
                    }
            usable = self._all(bool(self._signal)) and self._writes_show_through()
        if not usable:
            for pipe in (*self._listen.values(), *self._signal.values()):
                pipe.close()
            return None
        team.on_abort.append(lambda: setattr(self, "_aborted", True))
        return self

    def _writes_show_through(self) -> bool:
        """Linux shows a write in copy-on-write maps that have only read the page. An emulated kernel may not."""
        mapping = self.map(self.size)
        if mapping is None:
            return False
        seen = mapping.tensor(0, (self.size,), torch.uint8, writable=False)
        seen.sum()
        mapping.tensor(self.rank, (1,), torch.uint8, writable=True).fill_(1)
        self._all(True)
        return self._all(bool(seen.all()))

    def map(self, nbytes: int) -> Mapping | None:
        """A collective call of the team."""
        mapping = None
        with contextlib.ExitStack() as stack:
            descriptor = None
            if self.rank == 0:
                with contextlib.suppress(OSError):
                    descriptor = stack.enter_context(_new_memory(nbytes)).fileno()
            descriptor = self._share(descriptor)[0]
            if descriptor is not None:
                with contextlib.suppress(RuntimeError):
                    mapping = Mapping(self._path(0, descriptor), nbytes)
            return mapping if self._all(mapping is not None) else None

    def reduce_scatter(self, sources: Sequence[Tensor], chunks: Sequence[Tensor], scale: float) -> Wait:
        turn = self._turn
        file, outbox = self._outbox(turn, len(self.peers) * sum(aligned(chunk.nbytes) for chunk in chunks))
        parts = [self.parts(source, chunk) for source, chunk in zip(sources, chunks, strict=True)]
        for place, peer in enumerate(self.peers):
            for split, posted in zip(parts, _places(outbox, place, chunks), strict=True):
                torch.mul(split[peer], scale, out=posted[: len(split[peer])])
        self._turn = 1 - turn
        for pipe in self._signal.values():
            pipe.write(_SIGNAL.pack(file.fileno(), len(outbox)))
        own = [split[self.rank] for split in parts]

        def wait() -> None:
            for count, peer in enumerate(self.peers):
                places = _places(self._inbox(peer, turn), (self.rank - peer) % self.size - 1, chunks)
                for mine, chunk, posted in zip(own, chunks, places, strict=True):
                    if len(mine) != len(chunk):
                        chunk, posted = chunk[: len(mine)], posted[: len(mine)]
                    if count == 0:
                        torch.add(posted, mine, alpha=scale, out=chunk)
                    else:
                        chunk.add_(posted)

        return wait

    def _outbox(self, turn: int, nbytes: int) -> tuple[io.FileIO, Tensor]:
        box = self._outboxes[turn]
        if box is None or len(box[1]) < nbytes:
            file = _new_memory(nbytes)
            if box:
                box[0].close()
            box = self._outboxes[turn] = (file, _bytes_of(self._path(self.rank, file.fileno()), nbytes))
        return box

    def _inbox(self, peer: int, turn: int) -> Tensor:
        """Wait for the peer's signal, and return its outbox."""
        pipe, poller = self._listen[peer], select.poll()
        poller.register(pipe, select.POLLIN)
        while not poller.poll(250):
            if self._aborted:
                raise ConnectionError("shared memory was given up")
        if not (signal := pipe.read(_SIGNAL.size)):
            raise ConnectionError("a rank closed its pipe")
        descriptor, nbytes = _SIGNAL.unpack(signal)
        if self._inboxes.get((peer, turn), (0,))[0] != nbytes:  # outboxes only grow
            try:
                self._inboxes[peer, turn] = (nbytes, _bytes_of(self._path(peer, descriptor), nbytes))
            except RuntimeError as error:
                raise ConnectionError("a rank's memory is gone") from error
        return self._inboxes[peer, turn][1]

    def _path(self, rank: int, descriptor: int) -> str:
        return f"/proc/{self._pids[rank]}/fd/{descriptor}"

    def _share(self, value: object) -> list[Any]:
        values = self._team.share(value, "setting up shared memory")
        return [values[member] for member in self._members]

    def _all(self, true: bool) -> bool:
        return all(self._team.exchange(true, "setting up shared memory")[0])


def _new_memory(nbytes: int) -> io.FileIO:
    file = io.FileIO(os.memfd_create("shardwise"), "r+")
    try:
        os.posix_fallocate(file.fileno(), 0, nbytes)  # an error now, rather than SIGBUS at the first write
    except OSError:
        file.close()
        raise
    return file


def _bytes_of(path: str, nbytes: int) -> Tensor:
    return torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")


def _places(box: Tensor, place: int, chunks: Sequence[Tensor]) -> Iterator[Tensor]:
    """Where in an outbox the chunks for its `place`-th peer lie."""
    offset = place * sum(aligned(chunk.nbytes) for chunk in chunks)
    for chunk in chunks:
        yield box[offset : offset + chunk.nbytes].view(chunk.dtype)
        offset += aligned(chunk.nbytes)
