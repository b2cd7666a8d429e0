"""Whole weights outside the model's forward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise import _torch
from shardwise.engine.calls import Call
from shardwise.engine.passes import gate_of_unit, passes
from shardwise.engine.sites import Region
from shardwise.engine.status import GATHERED, Activity
from shardwise.engine.unit import Unit
from shardwise.errors import ShardingError


@contextlib.contextmanager
def whole_weights(modules: Iterable[nn.Module], label: str, *, write: bool, stored: bool) -> Iterator[None]:
    """Inside, the modules hold private, whole copies of their weights, and running them needs no other rank."""
    region = Region(modules)
    with contextlib.ExitStack() as stack:
        with passes.running(Activity(GATHERED, label)):
            calls = {unit: stack.enter_context(_pinned(unit, write, stored)) for unit in region.units}
        undo = region.fill({unit: passes.tracked(call) for unit, (call, _) in calls.items()})
        passes.blocks += 1
        check = False
        try:
            yield
            check = True
        finally:
            passes.blocks -= 1
            region.restore(undo, check)
        own = [call for call, is_new in calls.values() if is_new]
        for call in own:
            call.check_unwritten()
    if write:
        _write_back(own, label)


@contextlib.contextmanager
def _pinned(unit: Unit, write: bool, stored: bool) -> Iterator[tuple[Call, bool]]:
    call = passes.held.get(unit)
    is_new = call is None or not call.pins
    if call is None or is_new:
        with _torch.outside_user_modes(), torch.no_grad():
            values = passes.gate(gate_of_unit(unit)).gather(unit, stored=True)
            if not stored:
                values = [value.to(slot.compute_dtype) for slot, value in zip(unit.slots, values, strict=True)]
        call = passes.held[unit] = Call(unit, values)
        call.writable = write
    elif write and not call.writable:
        raise ShardingError(f"{unit.name} is gathered read-only already. Use write=True outside any forward or block.")
    call.pins += 1
    try:
        yield call, is_new
    finally:
        call.pins -= 1
        if is_new:
            del passes.held[unit]


def _write_back(calls: list[Call], label: str) -> None:
    for call in calls:
        gate = gate_of_unit(call.unit)
        with gate.together(f"writing back {label}"), _torch.outside_user_modes(), torch.no_grad():
            for slot, weight in zip(call.unit.slots, call.weights or call.values, strict=True):
                whole = _as_gathered(slot.name, weight, call.values[slot.index])
                if gate.size > 1 and whole.numel():
                    dist.broadcast(whole.view(-1).view(torch.uint8), gate.ranks[0], group=gate.group)
                rows = whole[slice(*slot.rows.span)] if slot.split else whole
                slot.local.copy_(rows)
            torch.autograd.graph.increment_version([slot.param for slot in call.unit.slots])


def _as_gathered(name: str, weight: Tensor, value: Tensor) -> Tensor:
    """The user may have assigned to `weight.data`."""
    if weight.shape != value.shape:
        raise ShardingError(f"{name} was given the shape {list(weight.shape)}. Change shapes before sharding.")
    return weight.detach().to(value.device, value.dtype).contiguous()
