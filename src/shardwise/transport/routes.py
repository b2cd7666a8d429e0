"""The transports that one mesh needs."""

from __future__ import annotations

from dataclasses import dataclass

from shardwise.transport.c10d import PointToPoint, Transport
from shardwise.transport.shared import SharedMemory
from shardwise.transport.team import Team


@dataclass(frozen=True)
class Routes:
    shards: Transport  # among the ranks that share a parameter
    replicas: Transport  # among the ranks that hold the same rows
    everyone: Transport

    @classmethod
    def connect(cls, team: Team, shards: tuple[int, ...], replicas: tuple[int, ...], share_memory: bool) -> Routes:
        """A collective call of the team. `shards` and `replicas` are this rank's two groups."""
        on_gloo = team.backend == "gloo" and team.device.type == "cpu"
        kind = PointToPoint if on_gloo else Transport
        among_shards, among_replicas = (kind(team.subgroup(ranks), team.backend) for ranks in (shards, replicas))
        if share_memory and on_gloo and len(shards) > 1:
            among_shards = SharedMemory.connect(team, among_shards.group) or among_shards
        return cls(among_shards, among_replicas, kind(team.group, team.backend))
