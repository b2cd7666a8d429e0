"""A device mesh as the engine uses it: who shares a parameter, who replicates it, and how to reach them."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from shardwise.device import Lane, new_lane
from shardwise.engine.layout import Rows
from shardwise.errors import ShardingError
from shardwise.transport.routes import Routes
from shardwise.transport.team import Team


class Grid:
    """The mesh's last dimension shards, unless `split` is off, and the one before it replicates.

    Making one is a collective call of the team.
    """

    def __init__(self, team: Team, mesh: DeviceMesh, *, split: bool, share_memory: bool) -> None:
        self.team = team
        self.mesh = mesh
        self.split = split
        self.device = team.device
        self.on_cpu = self.device.type == "cpu"
        alone: tuple[int, ...] = (dist.get_rank(),)
        if not split:
            shards, replicas = alone, team.ranks
        else:
            shards, replicas = _ranks_along(mesh, -1), _ranks_along(mesh, 0) if mesh.ndim == 2 else alone
        self.routes = Routes.connect(team, shards, replicas, share_memory)
        self.gathers_in_place = self.routes.shards.size == 1 or self.routes.shards.shares_memory
        self.gather_lane: Lane = new_lane(self.device)
        self.reduce_lane: Lane = new_lane(self.device)

    def placements(self, shape: torch.Size) -> tuple[Placement, ...]:
        last = Shard(0) if self._splits(shape) else Replicate()
        return (*[Replicate()] * (self.mesh.ndim - 1), last)

    def rows(self, shape: torch.Size) -> Rows:
        shards = self.routes.shards
        return Rows(tuple(shape), shards.size, shards.rank) if self._splits(shape) else Rows(tuple(shape), 1, 0)

    def _splits(self, shape: torch.Size) -> bool:
        return self.split and len(shape) > 0 and shape.numel() > 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Grid:
        return self

    def __reduce__(self) -> NoReturn:
        raise ShardingError("A sharded model cannot be pickled: a rank holds only a part of it. Use shardwise.save.")


def _ranks_along(mesh: DeviceMesh, dim: int) -> tuple[int, ...]:
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    index: list[int | slice] = list(coordinate)
    index[dim] = slice(None)
    ranks: list[int] = mesh.mesh[tuple(index)].tolist()
    if ranks != sorted(ranks):
        raise ShardingError(f"The mesh lists ranks out of order ({ranks}). Sort them along each dimension.")
    return tuple(ranks)
