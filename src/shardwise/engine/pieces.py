"""Move tensors at rest between ranks, whatever their placements.

A *piece* is the block of a tensor that one rank holds. A *copy* is a set of ranks whose pieces make one whole tensor:
full sharding has one copy, hybrid sharding one a host, and a plain tensor is a copy of one piece on every rank.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.boxes import index_at
from shardwise.engine.boxes import local as local
from shardwise.engine.gate import Gate
from shardwise.errors import ShardingError

MESSAGE_BYTES = 32 << 20  # tensors are batched into messages of about this size
_ALIGNMENT = 16  # of each tensor within a message; enough for any dtype

Parcel = tuple[int, Tensor]  # a peer's rank in the gate, and what goes to it or where what it sends goes


def piece_count(tensor: Tensor) -> int:
    """How many pieces make one copy."""
    return math.prod(tensor.device_mesh.size(axis) for axis in _cuts(tensor)) if isinstance(tensor, DTensor) else 1


def box(tensor: Tensor, coordinate: Sequence[int] | None = None) -> tuple[slice, ...]:
    """The index into the whole tensor of the piece at this place in the mesh; by default, of this rank's."""
    if not isinstance(tensor, DTensor):
        return ()
    return index_at(tensor, coordinate or tensor.device_mesh.get_coordinate() or ())


def _cuts(tensor: DTensor) -> tuple[int, ...]:
    """The axes of the mesh along which ranks hold different pieces."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ShardingError(f"A tensor with placements {tensor.placements} is not reduced yet. Redistribute it.")
    return tuple(axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate())


def placed_like(model: DTensor, piece: Tensor) -> DTensor:
    """A DTensor with `model`'s shape and placements around `piece`, which stays on its own device."""
    return _torch.make_dtensor(
        piece, _torch.dtensor_spec(model.device_mesh, model.placements, model.shape, piece.dtype)
    )


@dataclass(frozen=True)
class Holders:
    """Who holds the pieces of a tensor."""

    copies: list[list[int]]  # [copy][piece] -> rank in the gate
    coordinates: list[tuple[int, ...]]  # [piece] -> a place in the mesh that holds it
    copy_of: dict[int, int]  # rank in the gate -> its copy

    def parcels(self, copy: int, tensor: Tensor, whole: Tensor) -> list[Parcel]:
        """Each rank of one copy, with the view of `whole` that is its piece of `tensor`."""
        pairs = zip(self.copies[copy], self.coordinates, strict=True)
        return [(rank, whole[box(tensor, coordinate)]) for rank, coordinate in pairs]


class Router:
    """Routes pieces among the ranks of a gate. Use it inside `gate.together`, with the same calls on every rank."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self._known: dict[object, Holders] = {}

    def holders(self, tensor: Tensor) -> Holders:
        key = (tensor.device_mesh, _cuts(tensor)) if isinstance(tensor, DTensor) else None
        if key not in self._known:
            copies, coordinates = self._survey(tensor)
            copy_of = {rank: copy for copy, ranks in enumerate(copies) for rank in ranks}
            self._known[key] = Holders(copies, coordinates, copy_of)
        return self._known[key]

    def _survey(self, tensor: Tensor) -> tuple[list[list[int]], list[tuple[int, ...]]]:
        if not isinstance(tensor, DTensor):
            return [[rank] for rank in range(self.gate.size)], [()]
        mesh, cuts = tensor.device_mesh, list(_cuts(tensor))
        coordinates = list(itertools.product(*(range(n if axis in cuts else 1) for axis, n in enumerate(mesh.shape))))
        order = [axis for axis in range(mesh.ndim) if axis not in cuts] + cuts
        rows: list[list[int]] = mesh.mesh.permute(order).reshape(-1, len(coordinates)).tolist()
        if mesh.size() < self.gate.size:  # the other ranks hold their copies on meshes of their own
            me = self.gate.ranks[self.gate.rank]
            mine = [row for row in rows if row[0] == me]
            rows = [row for told in self.gate.share(mine) for row in told]
        index = {rank: position for position, rank in enumerate(self.gate.ranks)}
        return [[index[rank] for rank in row] for row in rows], coordinates

    def exchange(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> Callable[[], None]:
        """Start one all-to-all, and return the call that finishes it.

        What one rank sends to another fills that rank's `receives` from it, in order. Tensors may be on any device.
        """
        me = self.gate.rank
        kept = ([tensor for rank, tensor in parcels if rank == me] for parcels in (sends, receives))
        for source, target in zip(*kept, strict=True):
            target.copy_(source)
        if self.gate.size == 1:
            return lambda: None
        outgoing, incoming = _Message(self.gate, sends), _Message(self.gate, receives)
        for slot, tensor in outgoing.slots():
            slot.copy_(tensor)
        # All-to-all is the one collective that moves no needless byte on any backend.
        work = self.gate.team.all_to_all(incoming.data, outgoing.data, incoming.sizes, outgoing.sizes)
        outgoing.parcels.clear()

        def finish(keep_alive: Tensor = outgoing.data) -> None:
            work.wait()
            for slot, tensor in incoming.slots():
                tensor.copy_(slot)

        return finish

    def wholes(
        self, tensors: Sequence[Tensor], *, only: int | None = None, device: torch.device | None = None
    ) -> Iterator[Tensor | None]:
        """Yield a whole, plain copy of each tensor: on every rank, or on the rank `only` and None on the others."""
        me = self.gate.rank
        for batch in _batches(tensors):
            sends: list[Parcel] = []
            receives: list[Parcel] = []
            results: list[Tensor | None] = []
            for tensor in batch:
                holders, whole = self.holders(tensor), None
                copy = holders.copy_of[me]
                sends += [(rank, local(tensor)) for rank in holders.copies[copy] if only in (None, rank)]
                if only in (None, me):
                    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device or self.gate.device)
                    receives += holders.parcels(copy, tensor, whole)
                results.append(whole)
            self.exchange(sends, receives)()
            yield from results

    def scatter(self, whole: Tensor | None, source: int, tensor: Tensor, piece: Tensor) -> None:
        """Fill every rank's `piece` with its part, were it placed as `tensor` is, of the source rank's `whole`."""
        holders = self.holders(tensor)
        for copy in range(len(holders.copies)):  # one at a time, so that the message does not grow with their number
            sends = [] if whole is None else holders.parcels(copy, tensor, whole)
            self.exchange(sends, [(source, piece)] if holders.copy_of[self.gate.rank] == copy else [])()


def whole_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and size + whole_bytes(tensor) > MESSAGE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += whole_bytes(tensor)
    if batch:
        yield batch


class _Message:
    """One side of an all-to-all: the parcels of the other ranks as bytes, in rank order."""

    def __init__(self, gate: Gate, parcels: Sequence[Parcel]) -> None:
        self.parcels = sorted((p for p in parcels if p[0] != gate.rank and p[1].numel()), key=lambda p: p[0])
        self.sizes = [0] * gate.size
        for rank, tensor in self.parcels:
            self.sizes[rank] += _padded(tensor)
        self.data = torch.empty(sum(self.sizes), dtype=torch.uint8, device=gate.device)

    def slots(self) -> Iterator[tuple[Tensor, Tensor]]:
        offset = 0
        for _, tensor in self.parcels:
            yield self.data[offset : offset + whole_bytes(tensor)].view(tensor.dtype).view(tensor.shape), tensor
            offset += _padded(tensor)


def _padded(tensor: Tensor) -> int:
    return -(-whole_bytes(tensor) // _ALIGNMENT) * _ALIGNMENT
