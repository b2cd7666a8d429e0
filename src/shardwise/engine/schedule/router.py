"""Moving tensors between ranks outside a pass, whatever their placements: for state dicts, exports and `ByOwner`.

A *copy* is a set of ranks whose shards make one full tensor. Full sharding has one copy, hybrid sharding one a host,
and a plain tensor is a copy with one shard on every rank.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.engine.layout.placements import full_bytes, local, shard_index, split_axes
from shardwise.engine.schedule.coordinator import Coordinator

_ALIGNMENT = 16  # of each tensor within a message; enough for any dtype

Parcel = tuple[int, Tensor]  # a peer's rank in the group, and the tensor to send to it or to receive from it into


@dataclass(frozen=True)
class Holders:
    """Who holds the shards of a tensor."""

    copies: list[list[int]]  # [copy][shard] -> rank in the group
    coordinates: list[tuple[int, ...]]  # [shard] -> a place in the mesh that holds it
    copy_of: dict[int, int]  # rank in the group -> its copy

    def parcels(self, copy: int, tensor: Tensor, full: Tensor) -> list[Parcel]:
        """Each rank of one copy, with the view of `full` that is its shard of `tensor`."""
        pairs = zip(self.copies[copy], self.coordinates, strict=True)
        return [(rank, full[shard_index(tensor, coordinate)]) for rank, coordinate in pairs]


class Router:
    """Use it inside `coordinator.together`, with the same calls on every rank."""

    MESSAGE_BYTES = 32 << 20  # tensors are batched into messages of about this size

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self._known: dict[object, Holders] = {}

    def holders(self, tensor: Tensor) -> Holders:
        key = (tensor.device_mesh, split_axes(tensor)) if isinstance(tensor, DTensor) else None
        if key not in self._known:
            copies, coordinates = self._survey(tensor)
            copy_of = {rank: copy for copy, ranks in enumerate(copies) for rank in ranks}
            self._known[key] = Holders(copies, coordinates, copy_of)
        return self._known[key]

    def _survey(self, tensor: Tensor) -> tuple[list[list[int]], list[tuple[int, ...]]]:
        if not isinstance(tensor, DTensor):
            return [[rank] for rank in range(self.coordinator.size)], [()]
        mesh, cuts = tensor.device_mesh, list(split_axes(tensor))
        coordinates = list(itertools.product(*(range(n if axis in cuts else 1) for axis, n in enumerate(mesh.shape))))
        order = [axis for axis in range(mesh.ndim) if axis not in cuts] + cuts
        rows: list[list[int]] = mesh.mesh.permute(order).reshape(-1, len(coordinates)).tolist()
        if mesh.size() < self.coordinator.size:  # the other ranks hold their copies on meshes of their own
            mine = [row for row in rows if row[0] == self.coordinator.ranks[self.coordinator.rank]]
            rows = [row for told in self.coordinator.share(mine) for row in told]
        index = {rank: position for position, rank in enumerate(self.coordinator.ranks)}
        return [[index[rank] for rank in row] for row in rows], coordinates

    def exchange(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> Callable[[], None]:
        """Start one all-to-all, and return the call that finishes it.

        What one rank sends to another fills that rank's `receives` from it, in order. Tensors may be on any device.
        """
        me = self.coordinator.rank
        kept = ([tensor for rank, tensor in parcels if rank == me] for parcels in (sends, receives))
        for source, target in zip(*kept, strict=True):
            target.copy_(source)
        if self.coordinator.size == 1:
            return lambda: None
        outgoing, incoming = _AllToAllBuffer(self.coordinator, sends), _AllToAllBuffer(self.coordinator, receives)
        for slot, tensor in outgoing.slots():
            slot.copy_(tensor)
        # All-to-all is the one collective that moves no needless byte on any backend.
        work = self.coordinator.rank_group.all_to_all(incoming.data, outgoing.data, incoming.sizes, outgoing.sizes)
        outgoing.parcels.clear()

        def finish(keep_alive: Tensor = outgoing.data) -> None:
            work.wait()
            for slot, tensor in incoming.slots():
                tensor.copy_(slot)

        return finish

    def gather(
        self, tensors: Sequence[Tensor], *, only: int | None = None, device: torch.device | None = None
    ) -> Iterator[Tensor | None]:
        """Yield a full, plain copy of each tensor: on every rank, or on the rank `only` and None on the others."""
        me = self.coordinator.rank
        for batch in _batches(tensors):
            sends: list[Parcel] = []
            receives: list[Parcel] = []
            results: list[Tensor | None] = []
            for tensor in batch:
                holders, full = self.holders(tensor), None
                copy = holders.copy_of[me]
                sends += [(rank, local(tensor)) for rank in holders.copies[copy] if only in (None, rank)]
                if only in (None, me):
                    full = torch.empty(tensor.shape, dtype=tensor.dtype, device=device or self.coordinator.device)
                    receives += holders.parcels(copy, tensor, full)
                results.append(full)
            self.exchange(sends, receives)()
            yield from results


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and size + full_bytes(tensor) > Router.MESSAGE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += full_bytes(tensor)
    if batch:
        yield batch


class _AllToAllBuffer:
    """One side of an all-to-all: the parcels of the other ranks as bytes, in rank order."""

    def __init__(self, coordinator: Coordinator, parcels: Sequence[Parcel]) -> None:
        self.parcels = sorted((p for p in parcels if p[0] != coordinator.rank and p[1].numel()), key=lambda p: p[0])
        self.sizes = [0] * coordinator.size
        for rank, tensor in self.parcels:
            self.sizes[rank] += _padded(tensor)
        self.data = torch.empty(sum(self.sizes), dtype=torch.uint8, device=coordinator.device)

    def slots(self) -> Iterator[tuple[Tensor, Tensor]]:
        offset = 0
        for _, tensor in self.parcels:
            yield self.data[offset : offset + full_bytes(tensor)].view(tensor.dtype).view(tensor.shape), tensor
            offset += _padded(tensor)


def _padded(tensor: Tensor) -> int:
    return -(-full_bytes(tensor) // _ALIGNMENT) * _ALIGNMENT
