"""Checks around every optimizer's step, which is the last moment at which a mistake is harmless."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise import _torch
from shardwise.engine import gradients
from shardwise.engine.heap import heap
from shardwise.engine.passes import gate_of_unit, passes
from shardwise.engine.pieces import local
from shardwise.engine.state import fit_loaded_state
from shardwise.engine.survey import successor
from shardwise.engine.unit import Slot, slot_of
from shardwise.errors import ShardingError


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _sharded(optimizer: Optimizer) -> list[Slot]:
    params = list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))
    slots = list(map(slot_of, params))
    for param in itertools.compress(params, map(operator.not_, slots)):
        if stale := successor(param):
            raise ShardingError(
                f"This optimizer was made before the model was sharded. It holds the old {stale.name}, and would "
                "train nothing. Make the optimizer after shardwise.shard(model)."
            )
    return list(filter(None, slots))


@_torch.untraced
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    slots = _sharded(optimizer)
    units = {slot.unit for slot in slots}
    if not units:
        return
    passes.recall()
    fit_loaded_state(optimizer)
    if any(gate_of_unit(unit).joined for unit in {unit.grid: unit for unit in units}.values()):
        raise ShardingError(
            "An optimizer step inside `with shardwise.join(model):` cannot be right: a rank that has left would not "
            "update its shards. Step after the block."
        )
    if any(call.pins for call in passes.held.values()) and any(passes.pinned(slot.section) for slot in slots):
        raise ShardingError(
            "An optimizer step while the weights are gathered would leave the gathered copies stale. Step outside "
            "the model's forward, and outside `with shardwise.gathered(...):`."
        )
    unaveraged = (slot for slot in slots if slot.unit.replicas_apart and slot.param.grad is not None)
    if any(unit.replicas_apart for unit in units) and (apart := next(unaveraged, None)):
        raise ShardingError(
            f"The gradient of {apart.name} is not yet averaged over the replicas. Call set_requires_all_reduce(True) "
            "before the last backward of each optimizer step, and step after that backward."
        )
    if _torch.in_backward():  # from a parameter's hook, when all ranks are done with it unless they diverge
        if any(unit.settings.divergent for unit in units):
            raise ShardingError("With divergent=True, other ranks may still need a weight. Step after backward.")
        return
    passes.pause()
    for slot in slots:
        if not slot.accounted_for and slot.param.grad is not None:
            _warn_of_own_gradient(slot, slot.param.grad)
        if slot.unsynced is not None:
            gradients.honour_zero_grad(slot.unit)
        if slot.unsynced is not None:
            raise ShardingError(
                f"The gradient of {slot.name} is still on this rank alone, since its last backward ran under "
                "no_sync. Run the last backward before each optimizer step outside it."
            )


def _warn_of_own_gradient(slot: Slot, grad: torch.Tensor) -> None:
    """It is no error, since it is right where the ranks' terms are equal, as a penalty on the weights is."""
    slot.accounted_for = slot.unit.grid.team.size == 1 or not local(grad).numel()
    if not slot.accounted_for and local(grad).any():  # torch's checkpoints step with zeros, to make state
        slot.accounted_for = True
        warnings.warn(
            f"{slot.name} has a gradient that no forward of the model gave it, and that is not averaged over the "
            "ranks. If it comes from a loss that reads the parameter outside the model and depends on this rank's "
            "data, compute that loss inside `with shardwise.gathered(module):`.",
            stacklevel=2,
        )


@_torch.untraced
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Fused and foreach optimizers leave a DTensor's version as it was, and backward relies on it.
    stepped = [slot for slot in _sharded(optimizer) if slot.param.grad is not None]
    if stepped:
        torch.autograd.graph.increment_version([slot.param for slot in stepped])
    if not _torch.in_backward():
        for unit in {slot.unit for slot in stepped}:
            unit.show_changes()
        if stepped:
            heap.end_step()
