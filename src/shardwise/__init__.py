"""Fully sharded data parallel training for PyTorch."""

from shardwise.api import describe, gathered, join, no_sync, shard
from shardwise.engine.settings import Precision
from shardwise.errors import RankError, ShardingError

__all__ = [
    "Precision",
    "RankError",
    "ShardingError",
    "describe",
    "gathered",
    "join",
    "no_sync",
    "shard",
]
