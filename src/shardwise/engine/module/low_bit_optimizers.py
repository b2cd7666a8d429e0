"""What the optimizers of bitsandbytes and torchao need before they step on shards. Neither library is imported."""

import types
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise.engine.layout.placements import local, placed_like
from shardwise.errors import ShardingError


def is_bitsandbytes(optimizer: Optimizer) -> bool:
    return _comes_from(optimizer, "bitsandbytes")


def prepare_low_bit(optimizer: Optimizer) -> None:
    if is_bitsandbytes(optimizer):
        name = type(optimizer).__name__
        raise ShardingError(
            f"bitsandbytes' {name} works on whole tensors, and these parameters are sharded. Make it as "
            f"shardwise.optim.ByOwner({name}, params, ...), or use torchao's AdamW8bit, which works on shards."
        )
    if _comes_from(optimizer, "torchao"):
        vars(optimizer)["_new_buffer"] = types.MethodType(_new_moment, optimizer)


def _comes_from(optimizer: Optimizer, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(optimizer).__mro__)


def _new_moment(optimizer: Any, param: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torchao's own wrapping loses a quantised moment's dtype, and its step then fails for a bfloat16 parameter."""
    moment: Tensor = type(optimizer)._new_buffer(optimizer, local(param), *args, **kwargs)
    return placed_like(param, moment) if isinstance(param, DTensor) else moment
