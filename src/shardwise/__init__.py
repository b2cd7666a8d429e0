"""Fully sharded data parallel training for PyTorch."""

from shardwise import optim
from shardwise.api import describe, gathered, join, no_sync, shard
from shardwise.engine.settings import Precision
from shardwise.errors import RankError, ShardingError
from shardwise.optim.clip import clip_grad_norm_

__all__ = [
    "Precision",
    "RankError",
    "ShardingError",
    "clip_grad_norm_",
    "describe",
    "gathered",
    "join",
    "no_sync",
    "optim",
    "shard",
]
