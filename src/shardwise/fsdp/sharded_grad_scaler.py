"""The grad scaler, under the name that torch's has."""

from shardwise.optim.scaler import ShardedGradScaler

__all__ = ["ShardedGradScaler"]
