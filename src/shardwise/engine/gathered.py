"""Whole weights outside the model's forward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise import _torch
from shardwise.engine.calls import Call
from shardwise.engine.passes import Loan, gate_of_unit, passes
from shardwise.engine.pieces import local
from shardwise.engine.sites import Region
from shardwise.engine.status import GATHERED, Activity
from shardwise.engine.unit import Section
from shardwise.errors import ShardingError

Copies = Callable[[Section, list[Tensor]], Call]  # makes a block's call of what was gathered


@contextlib.contextmanager
def whole_weights(modules: Iterable[nn.Module], label: str, *, write: bool, stored: bool) -> Iterator[None]:
    """Inside, the modules hold private, whole copies of their weights, and running them needs no other rank."""
    passes.recall()
    copies = functools.partial(_tracked_copies, write=write, stored=stored)
    with _filled(Region(modules), label, copies, write=write, stored=stored):
        yield


@contextlib.contextmanager
def whole_parameters(
    modules: Iterable[nn.Module], label: str, *, write: bool, only: int | None, device: torch.device | None
) -> Iterator[None]:
    """As `whole_weights`, but the copies are leaves, on `device`, that may always be changed and carry no gradient.

    With `only`, the other ranks of the gate supply their shards and keep them.
    """
    passes.recall()
    region = Region(modules)
    if only is None or all(gate_of_unit(unit).rank == only for unit in region.units):
        with _filled(region, label, functools.partial(_leaf_copies, device=device), write=write, stored=True) as calls:
            yield
        for call in calls if write else ():
            for slot, leaf in zip(call.section.slots, call.weights.values(), strict=True):
                vars(slot.param.requires_grad_(leaf.requires_grad)).update(vars(leaf))
        return
    with passes.running(Activity(GATHERED, label)), _torch.outside_user_modes(), torch.no_grad():
        for section in region.masks:
            if not passes.pinned(section):
                passes.gate(gate_of_unit(section.unit)).gather(section, stored=True)
    yield


def lend(borrower: object, modules: Iterable[nn.Module]) -> None:
    """Give the modules whole weights, as a forward sees them, until `passes` recalls them.

    During a pass there is nothing to do, since a weight is then gathered when it is read.
    """
    region = Region(modules)
    if passes.depth or _torch.in_backward() or all(map(passes.pinned, region.masks)):
        return
    stack = contextlib.ExitStack()
    copies = functools.partial(_tracked_copies, write=False, stored=False)
    stack.enter_context(_filled(region, "unshard", copies, write=False, stored=False))
    passes.loans[borrower] = Loan(stack.close, all(unit.settings.keep_weights for unit in region.units))


def _tracked_copies(section: Section, values: list[Tensor], write: bool, stored: bool) -> Call:
    if not stored:
        values = [value.to(slot.compute_dtype) for slot, value in zip(section.slots, values, strict=True)]
    call = Call(section, values)
    call.writable = write
    return call


def _leaf_copies(section: Section, values: list[Tensor], device: torch.device | None) -> Call:
    call = Call(section, [value.to(device) for value in values])
    call.writable, call.covered, call.mask = True, section.mask, section.unit.trainable(section.mask)
    for slot, value in zip(section.slots, call.values.values(), strict=True):
        leaf = nn.Parameter(value, slot.param.requires_grad)
        vars(leaf).update(slot.attributes)
        if leaf.requires_grad:
            leaf.register_hook(functools.partial(_refuse_gradient, slot.name))
        call.weights[slot.index] = leaf
    return call


def _refuse_gradient(name: str, grad: Tensor) -> NoReturn:
    raise ShardingError(
        f"The loss depends on a summoned copy of {name}, whose gradient would never reach the shards. Run the forward "
        "outside the block, or use `with shardwise.gathered(module):`, which is differentiable."
    )


@contextlib.contextmanager
def _filled(region: Region, label: str, copies: Copies, *, write: bool, stored: bool) -> Iterator[list[Call]]:
    """Yields the calls that are the block's own, and not those of a block or a forward around it."""
    with contextlib.ExitStack() as stack:
        with passes.running(Activity(GATHERED, label)):
            calls = {section: stack.enter_context(_pinned(section, write, copies)) for section in region.masks}
        own = [call for call, is_new in calls.values() if is_new]
        weights = {section: passes.tracked(call, section.mask) for section, (call, _) in calls.items()}
        undo = region.fill(weights, lower=not stored)
        passes.blocks += 1
        check = False
        try:
            yield own
            check = True
        finally:
            passes.blocks -= 1
            region.restore(undo, check)
        for call in own:
            call.check_unwritten()
    if write:
        _write_back(own, label)


@contextlib.contextmanager
def _pinned(section: Section, write: bool, copies: Copies) -> Iterator[tuple[Call, bool]]:
    call = passes.pinned(section)
    is_new = call is None
    if call is None:
        with _torch.outside_user_modes(), torch.no_grad():
            gate = passes.gate(gate_of_unit(section.unit))
            call = passes.held[section] = copies(section, gate.gather(section, stored=True))
    if write and not call.writable:
        raise ShardingError(
            f"{section.name} is gathered read-only already. Use write=True outside any forward or block."
        )
    call.pins.append(section)
    try:
        yield call, is_new
    finally:
        call.pins.remove(section)
        if is_new:
            del passes.held[section]


def _write_back(calls: list[Call], label: str) -> None:
    for call in calls:
        gate = gate_of_unit(call.unit)
        with gate.together(f"writing back {label}"), _torch.outside_user_modes(), torch.no_grad():
            changed = False
            for slot, value in zip(call.section.slots, call.values.values(), strict=True):
                whole = _as_gathered(slot.name, call.weights[slot.index], value).to(gate.device)
                if gate.size > 1 and whole.numel():
                    dist.broadcast(whole.view(-1).view(torch.uint8), gate.ranks[0], group=gate.group)
                rows = (whole[slice(*slot.rows.span)] if slot.split else whole).to(slot.local.device)
                changed = changed or not torch.equal(rows, slot.local)
                slot.local.copy_(rows)
            if any(gate.share(changed)):  # a block that only looked must not spoil a backward that is still to come
                torch.autograd.graph.increment_version([slot.param for slot in call.section.slots])


def _as_gathered(name: str, weight: Tensor, value: Tensor) -> Tensor:
    """The user may have assigned to `weight.data`."""
    if weight.shape != value.shape:
        raise ShardingError(f"{name} was given the shape {list(weight.shape)}. Change shapes before sharding.")
    return local(weight).to(value.device, value.dtype).contiguous()
