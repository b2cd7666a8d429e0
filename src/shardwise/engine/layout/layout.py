"""The layout seam: which part of a parameter each rank holds.

Collectives move one flat *chunk* of equal length for each rank. A layout converts between those chunks, the shard and
the unsharded tensor. `choose_layout` picks one for each parameter.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import Tensor
from torch.distributed.tensor import Placement, Replicate, Shard


@dataclass(frozen=True)
class Layout:
    """The base layout does not split: every rank holds the full tensor."""

    shape: tuple[int, ...]
    ranks: int = 1  # that it is split over
    rank: int = 0

    placement: ClassVar[Placement] = Replicate()  # of the DTensor that the parameter is at rest
    concatenates: ClassVar[bool] = False  # whether the chunks, end to end, are the unsharded tensor's memory

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """Of a contiguous shard."""
        shape = self.local_shape
        return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return self.shape

    @cached_property
    def chunk(self) -> int:
        """The elements that each rank sends, with the padding that makes all ranks equal."""
        return self.numel

    def shard_of(self, unsharded: Tensor) -> Tensor:
        """A view of this rank's part."""
        return unsharded

    def shard_in(self, message: Tensor, offset: int) -> Tensor:
        """A view, in the shard's shape, of the chunk that starts at `offset` of the message's storage."""
        return message.as_strided(self.local_shape, self.strides, offset)

    def from_chunks(self, chunks: Tensor) -> Tensor:
        """The unsharded tensor, from an all-gather's result of shape (ranks, chunk). A view, if it `concatenates`."""
        return chunks.as_strided(self.shape, self.strides)

    def to_chunks(self, gradient: Tensor) -> Tensor:
        """An unsharded gradient, arranged so that `torch.chunk` along its first dimension gives each rank's part."""
        return gradient


class Rows(Layout):
    """Splits the first dimension as `torch.chunk` does, so the last ranks may get few rows, or none."""

    placement, concatenates = Shard(0), True

    @cached_property
    def span(self) -> tuple[int, int]:
        """This rank's first row, and the one after its last."""
        each = -(-self.shape[0] // self.ranks)
        return min(self.rank * each, self.shape[0]), min((self.rank + 1) * each, self.shape[0])

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return self.span[1] - self.span[0], *self.shape[1:]

    @cached_property
    def chunk(self) -> int:
        return -(-self.shape[0] // self.ranks) * math.prod(self.shape[1:])

    def shard_of(self, unsharded: Tensor) -> Tensor:
        return unsharded[slice(*self.span)]


def choose_layout(shape: tuple[int, ...], ranks: int, rank: int) -> Layout:
    """Scalars and empty tensors have no rows to split. The planner calls this too."""
    return Rows(shape, ranks, rank) if shape and all(shape) else Layout(shape)
