"""Checks around every optimizer's step, which is the last moment at which a mistake is harmless."""

import itertools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from shardwise import _torch
from shardwise.engine.comm.gradients import honour_zero_grad
from shardwise.engine.layout.placements import local
from shardwise.engine.module.low_bit_optimizers import finish_low_bit, prepare_low_bit
from shardwise.engine.module.state_dict import fit_loaded_state
from shardwise.engine.params import ShardedParam, sharded_param, successor
from shardwise.engine.runtime.runtime import runtime
from shardwise.engine.runtime.unshard import pinned
from shardwise.errors import ShardingError

STEP_OBSERVERS: list[Callable[[Optimizer], None]] = []  # called after each optimizer's step


@_torch.untraced
def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    params = _sharded_params(optimizer)
    units = {param.unit for param in params}
    if not units:
        return
    prepare_low_bit(optimizer, params)
    runtime.reshard_manual()
    fit_loaded_state(optimizer)
    if any(runtime.coordinators.of_mesh(mesh.device_mesh).joined for mesh in {unit.mesh for unit in units}):
        raise ShardingError(
            "An optimizer step inside `with shardwise.join(model):` cannot be right: a rank that has left would not "
            "update its shards. Step after the block."
        )
    if any(one.pins for one in runtime.residency.held.values()) and any(pinned(param.group) for param in params):
        raise ShardingError(
            "An optimizer step while the weights are gathered would leave the gathered copies stale. Step outside "
            "the model's forward, and outside `with shardwise.gathered(...):`."
        )
    if unaveraged := next((p for p in params if p.unit.replicas_differ and p.tensor.grad is not None), None):
        raise ShardingError(
            f"The gradient of {unaveraged.name} is not yet averaged over the replicas. Call "
            "set_requires_all_reduce(True) before the last backward of each optimizer step, and step after that "
            "backward."
        )
    if _torch.in_backward():  # from a parameter's hook. All ranks are done with that parameter, unless they diverge.
        if any(unit.settings.divergent for unit in units):
            raise ShardingError("With divergent=True, other ranks may still need a weight. Step after backward.")
        return
    runtime.pause()
    for param in params:
        if not param.grad_is_ours and param.tensor.grad is not None:
            _warn_of_own_gradient(param, local(param.tensor.grad))
        if param.unsynced_grad is not None:
            honour_zero_grad(param.unit)
        if param.unsynced_grad is not None:
            raise ShardingError(
                f"The gradient of {param.name} is still on this rank alone, since its last backward ran under "
                "no_sync. Run the last backward before each optimizer step outside it."
            )


@_torch.untraced
def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Fused and foreach optimizers leave a DTensor's version as it was, and backward relies on it.
    stepped = [param for param in _sharded_params(optimizer) if param.tensor.grad is not None]
    torch.autograd.graph.increment_version([param.tensor for param in stepped])
    for unit in () if _torch.in_backward() else {param.unit for param in stepped}:
        unit.publish_changes()
    finish_low_bit(optimizer)
    for observer in STEP_OBSERVERS:
        observer(optimizer)


def _sharded_params(optimizer: Optimizer) -> list[ShardedParam]:
    tensors = list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))
    params = list(map(sharded_param, tensors))
    for tensor in itertools.compress(tensors, map(operator.not_, params)):
        if stale := successor(tensor):
            raise ShardingError(
                f"This optimizer was made before the model was sharded. It holds the old {stale.name}, and would "
                "train nothing. Make the optimizer after shardwise.shard(model)."
            )
    return list(filter(None, params))


def _warn_of_own_gradient(param: ShardedParam, shard: torch.Tensor) -> None:
    """It is no error, since it is right where the ranks' terms are equal, as a penalty on the weights is."""
    param.grad_is_ours = param.unit.mesh.rank_group.size == 1 or not shard.numel()
    if not param.grad_is_ours and shard.any():  # torch's checkpoints step with zeros, to make state
        param.grad_is_ours = True
        warnings.warn(
            f"{param.name} has a gradient that no forward of the model gave it, and that is not averaged over the "
            "ranks. If it comes from a loss that reads the parameter outside the model and depends on this rank's "
            "data, compute that loss inside `with shardwise.gathered(module):`.",
            stacklevel=2,
        )
