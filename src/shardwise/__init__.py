"""Fully sharded data parallel training for PyTorch."""

from shardwise.errors import RankError, ShardingError

__all__ = [
    "RankError",
    "ShardingError",
]
