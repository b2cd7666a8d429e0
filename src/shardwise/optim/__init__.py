"""What works on sharded gradients: clipping, loss scaling, and optimizers that need whole tensors."""

from shardwise.optim.by_owner import ByOwner
from shardwise.optim.scaler import ShardedGradScaler

__all__ = ["ByOwner", "ShardedGradScaler"]
