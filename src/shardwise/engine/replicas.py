"""Accumulating under hybrid sharding with no traffic between the replicas until the last backward.

Meanwhile `.grad` holds each replica's own mean. Averaging that changes nothing that the replicas already agree on, so
it is right whatever `.grad` held before, and whenever it was cleared.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from shardwise import _torch
from shardwise.engine.unit import Unit


def stay_apart(unit: Unit) -> bool:
    """Whether the unit's next reduce is to leave the replicas out. Once one has, all do until `reconcile`."""
    settings = unit.settings
    # Ranks that diverge have no common last backward, and hooks expect final values.
    if not (settings.sync_replicas or settings.divergent or settings.reducer or settings.after_reduce):
        unit.replicas_apart = unit.grid.split and unit.grid.routes.replicas.size > 1
    return unit.replicas_apart


def reconcile(units: Iterable[Unit]) -> None:
    """Average the gradients that are due. Every rank calls this as a backward ends, with nothing else in flight."""
    due = [unit for unit in units if unit.replicas_apart and unit.settings.sync_replicas and unit.settings.sync]
    for unit in sorted(due, key=lambda unit: unit.uid):
        grid, replicas = unit.grid, unit.grid.routes.replicas
        grads = [_torch.local_of(s.param.grad) for s in unit.slots if s.split and s.param.grad is not None]
        grads = [grad for grad in grads if grad.numel()]
        shares = [grad.to(grid.device) / replicas.size for grad in grads]
        with grid.team.watch.waiting(f"average the replicas of {unit.name}"):
            replicas.all_reduce([torch.view_as_real(share) if share.is_complex() else share for share in shares])()
        for grad, mean in zip(grads, shares, strict=True):
            grad.copy_(mean)
        unit.replicas_apart = False
