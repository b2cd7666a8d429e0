"""What the optimizers of bitsandbytes and torchao need before they step on shards. Neither library is imported."""

import contextlib
import types
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise.engine.layout.placements import local, placed_like
from shardwise.engine.params import ShardedParam
from shardwise.errors import ShardingError

_SEEDED = "_shardwise_seeded"  # an attribute of the optimizer during a step, which puts the generators back


def is_bitsandbytes(optimizer: Optimizer) -> bool:
    return _comes_from(optimizer, "bitsandbytes")


def prepare_low_bit(optimizer: Optimizer, params: list[ShardedParam]) -> None:
    if is_bitsandbytes(optimizer):
        name = type(optimizer).__name__
        raise ShardingError(
            f"bitsandbytes' {name} works on whole tensors, and these parameters are sharded. Make it as "
            f"shardwise.optim.ByOwner({name}, params, ...), or use torchao's AdamW8bit, which works on shards."
        )
    if _comes_from(optimizer, "torchao"):
        vars(optimizer)["_new_buffer"] = types.MethodType(_new_moment, optimizer)
    if getattr(optimizer, "bf16_stochastic_round", False):
        replicated = (p for p in params if p.unit.mesh.replicas.size > 1 and p.tensor.grad is not None)
        if first := next(replicated, None):
            _round_alike(optimizer, first)


def finish_low_bit(optimizer: Optimizer) -> None:
    if seeded := vars(optimizer).pop(_SEEDED, None):
        seeded.close()


def _round_alike(optimizer: Optimizer, first: ShardedParam) -> None:
    """Replicas that drew their own random numbers would drift apart. So they share a seed for this step."""
    device, count = first.unit.mesh.device, float(optimizer.state.get(first.tensor, {}).get("step", 0))
    seeded = vars(optimizer)[_SEEDED] = contextlib.ExitStack()
    seeded.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
    torch.manual_seed(zlib.crc32(f"{first.name} {first.layout.rank} {count}".encode()))


def _comes_from(optimizer: Optimizer, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(optimizer).__mro__)


def _new_moment(optimizer: Any, param: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torchao's own wrapping loses a quantised moment's dtype, and its step then fails for a bfloat16 parameter."""
    moment: Tensor = type(optimizer)._new_buffer(optimizer, local(param), *args, **kwargs)
    return placed_like(param, moment) if isinstance(param, DTensor) else moment
