"""Which part of a tensor each rank holds, for any placement on any mesh.

Placements cut each dimension on its own, so the pieces of a tensor always form a grid of boxes.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from shardwise import _torch
from shardwise.errors import ShardingError


class Box(NamedTuple):
    """A block of a whole tensor."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        shape = tuple(min(a + m, b + n) - s for s, a, m, b, n in zip(start, *self, *other, strict=True))
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def inside(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of this part of `tensor`."""
        for dim, (start, size) in enumerate(zip(*self, strict=True)):
            if size != tensor.shape[dim]:
                tensor = tensor.narrow(dim, start, size)
        return tensor


class Grid(NamedTuple):
    """A tensor cut into boxes, each with one holder."""

    cuts: tuple[tuple[int, ...], ...]  # for each dimension, rising from 0 to its size
    holders: tuple[int, ...]  # for each box, in row-major order

    @classmethod
    def whole(cls, shape: Sequence[int], holder: int) -> "Grid":
        return cls(tuple((0, size) if size else (0,) for size in shape), (holder,) if all(shape) else ())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(cuts[-1] for cuts in self.cuts)

    def touching(self, box: Box) -> Iterator[tuple[Box, int]]:
        """The boxes that overlap `box`, and their holders."""
        if all(box.shape):
            spans = [
                range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, start + size))
                for cuts, start, size in zip(self.cuts, *box, strict=True)
            ]
            for cell in itertools.product(*spans):
                index = 0
                for cuts, i in zip(self.cuts, cell, strict=True):
                    index = index * (len(cuts) - 1) + i
                start = tuple(cuts[i] for cuts, i in zip(self.cuts, cell, strict=True))
                shape = tuple(cuts[i + 1] - cuts[i] for cuts, i in zip(self.cuts, cell, strict=True))
                yield Box(start, shape), self.holders[index]

    def held_by(self, holder: int) -> Sequence[Box]:
        return _by_holder(self).get(holder, ())


@functools.lru_cache(maxsize=64)  # equal blocks share a few grids
def _by_holder(grid: Grid) -> dict[int, list[Box]]:
    boxes: dict[int, list[Box]] = {}
    for box, holder in grid.touching(Box.whole(grid.shape)):
        boxes.setdefault(holder, []).append(box)
    return boxes


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's piece, sharing its memory."""
    return (_torch.local_of(tensor) if isinstance(tensor, DTensor) else tensor).detach()


def held(tensor: torch.Tensor) -> dict[Box, torch.Tensor]:
    """The boxes of `tensor` that this rank holds, each with a view of its memory."""
    mine = local(tensor)
    if not isinstance(tensor, DTensor):
        return {Box.whole(mine.shape): mine} if mine.numel() else {}
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return {}
    runs = _runs(tensor.shape, tensor.placements, tensor.device_mesh.shape, coordinate)
    shape = tuple(sum(map(len, along)) for along in runs)
    if not math.prod(shape) and not mine.numel():
        return {}
    if mine.shape != shape:
        raise ShardingError(
            f"A DTensor of shape {tuple(tensor.shape)} placed as {tensor.placements} should have a local part of shape "
            f"{shape}, but has {tuple(mine.shape)}. Cut local parts as torch.chunk does."
        )
    offsets = [[0, *itertools.accumulate(map(len, along[:-1]))] for along in runs]
    boxes = zip(map(_box, itertools.product(*runs)), itertools.product(*offsets), strict=True)
    return {box: Box(offset, box.shape).of(mine) for box, offset in boxes}


def index_at(tensor: DTensor, coordinate: Sequence[int]) -> tuple[slice, ...]:
    """The index into the whole tensor of what the rank at `coordinate` holds, which must be one box."""
    runs = _runs(tensor.shape, tensor.placements, tensor.device_mesh.shape, coordinate)
    if any(a.stop != b.start for along in runs for a, b in itertools.pairwise(along)):
        raise ShardingError(
            f"A DTensor of shape {tuple(tensor.shape)} placed as {tensor.placements} gives a rank several separate "
            "blocks. Choose a mesh whose sizes divide that shape."
        )
    return tuple(slice(along[0].start, along[-1].stop) if along else slice(0, 0) for along in runs)


def grid_of(tensor: DTensor, ranks: Sequence[int], turn: int = 0) -> Grid:
    """How `tensor` is cut, with holders as indices into `ranks`. `turn` chooses among the holders of one box."""
    mesh = tensor.device_mesh
    copies = math.prod(size for size, place in zip(mesh.shape, tensor.placements, strict=True) if place.is_replicate())
    return _grid(tuple(tensor.shape), tuple(tensor.placements), mesh, tuple(ranks), turn % copies)


@functools.lru_cache(maxsize=1024)
def _grid(
    shape: tuple[int, ...], placements: tuple[Placement, ...], mesh: DeviceMesh, ranks: tuple[int, ...], turn: int
) -> Grid:
    index = {rank: i for i, rank in enumerate(ranks)}
    holders: dict[tuple[int, ...], list[int]] = {}
    coordinates = itertools.product(*map(range, mesh.shape))
    for rank, coordinate in zip(mesh.mesh.flatten().tolist(), coordinates, strict=True):
        for runs in itertools.product(*_runs(shape, placements, mesh.shape, coordinate)):
            holders.setdefault(_box(runs).start, []).append(index[rank])
    cuts = tuple(tuple(sorted({0, size, *(start[dim] for start in holders)})) for dim, size in enumerate(shape))
    return Grid(cuts, tuple(holders[start][turn] for start in sorted(holders)))


def _box(runs: Sequence[range]) -> Box:
    return Box(tuple(run.start for run in runs), tuple(map(len, runs)))


def _runs(
    shape: Sequence[int], placements: Sequence[Placement], mesh_shape: Sequence[int], coordinate: Sequence[int]
) -> list[list[range]]:
    """For each dimension, the runs of indices that the rank at `coordinate` holds, in the order it holds them."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]  # strides, chunks, which chunk
    for place, count, index in reversed(list(zip(placements, mesh_shape, coordinate, strict=True))):
        if place.is_replicate():
            continue
        dim = getattr(place, "dim", None)
        if dim is None:
            raise ShardingError(f"A DTensor placed as {place} is not reduced yet. Redistribute it first.")
        strides = int(getattr(place, "split_factor", 1))
        if strides == math.prod(count for _, count, _ in cuts[dim]):  # it cuts what tensor parallelism has left
            cuts[dim].append((1, count, index))
        else:
            cuts[dim].insert(0, (strides, count, index))
    held_runs = []
    for size, along in zip(shape, cuts, strict=True):
        runs = [range(size)] if size else []
        for strides, count, index in along:
            runs = [run for i in range(strides) for run in _chunk(_chunk(runs, strides, i), count, index)]
        held_runs.append(runs)
    return held_runs


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """What torch.chunk would give, of the indices in `runs`."""
    size = -(-sum(map(len, runs)) // count)
    start, kept = index * size, []
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            kept.append(part)
        start -= len(run)
    return kept
