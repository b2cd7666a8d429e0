"""Clipping, loss scaling, steps in backward, and optimizers that need whole tensors."""

from shardwise.optim.by_owner import ByOwner
from shardwise.optim.in_backward import step_in_backward
from shardwise.optim.scaler import ShardedGradScaler

__all__ = ["ByOwner", "ShardedGradScaler", "step_in_backward"]
