"""Which rows a rank holds, and which tensors travel together. Arithmetic only: there are no tensors here."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Rows:
    """A shape split along its first dimension as `torch.chunk` does it: the last ranks may get few rows, or none."""

    shape: tuple[int, ...]
    ranks: int  # 1 for a tensor that is not split
    rank: int

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def chunk(self) -> int:
        """Elements a rank, counting the padding that makes all ranks equal."""
        return self.numel if self.ranks == 1 else self._rows_each * math.prod(self.shape[1:])

    @cached_property
    def span(self) -> tuple[int, int]:
        """This rank's first row, and the one after its last."""
        first = self.rank * self._rows_each
        return min(first, self.shape[0]), min(first + self._rows_each, self.shape[0])

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return self.shape if self.ranks == 1 else (self.span[1] - self.span[0], *self.shape[1:])

    @cached_property
    def local_numel(self) -> int:
        return math.prod(self.local_shape)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """Of the whole tensor and of a shard alike."""
        return tuple(math.prod(max(size, 1) for size in self.shape[dim + 1 :]) for dim in range(len(self.shape)))

    @property
    def _rows_each(self) -> int:
        return -(-self.shape[0] // self.ranks)


@dataclass(frozen=True)
class Message(Generic[K]):
    """Tensors that travel as one. A rank's part is the members' chunks, end to end."""

    kind: K  # what the members have in common, such as their dtype
    members: tuple[int, ...]
    chunks: tuple[int, ...]

    @cached_property
    def length(self) -> int:
        return sum(self.chunks)

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        offsets = [0]
        for chunk in self.chunks[:-1]:
            offsets.append(offsets[-1] + chunk)
        return tuple(offsets)


def messages(tensors: Iterable[tuple[int, K, int, int]], pack_below: int) -> list[Message[K]]:
    """Give a large tensor a message of its own, which needs no copy, and pack the small ones of each kind.

    Each tensor is given as its index, its kind, its elements a rank and its bytes an element.
    """
    groups: dict[tuple[K, int | None], dict[int, int]] = {}
    for index, kind, chunk, itemsize in tensors:
        groups.setdefault((kind, None if chunk * itemsize < pack_below else index), {})[index] = chunk
    return [Message(kind, tuple(group), tuple(group.values())) for (kind, _), group in groups.items()]


@lru_cache(maxsize=256)
def bits(mask: int) -> tuple[int, ...]:
    """The indexes in a set that is written as bits."""
    return tuple(index for index in range(mask.bit_length()) if mask >> index & 1)


def mask_of(indexes: Iterable[int]) -> int:
    return _mask_of(tuple(indexes))


@lru_cache(maxsize=256)
def _mask_of(indexes: tuple[int, ...]) -> int:
    return sum(1 << index for index in indexes)
