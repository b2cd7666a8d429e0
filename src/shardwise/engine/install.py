"""Turning a surveyed model into a sharded one, in place."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Collection
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine import guards, tensor_parallel
from shardwise.engine.assignment import honour_data_assignment
from shardwise.engine.entries import intercept
from shardwise.engine.fused import shorten_fused_steps
from shardwise.engine.gate import Gate
from shardwise.engine.grid import Grid
from shardwise.engine.hooks import move_hooks
from shardwise.engine.parts import guard_parts
from shardwise.engine.pieces import local
from shardwise.engine.settings import Settings
from shardwise.engine.sites import Parameters, Site, site_of
from shardwise.engine.survey import Entry, Survey, replaced, successor
from shardwise.engine.unit import Section, Slot, Unit, as_parameter
from shardwise.errors import ShardingError


def install(gate: Gate, survey: Survey, grid: Grid, settings: Settings, methods: Collection[str] = ()) -> None:
    """A collective call. Parameters that are sharded already stay as they are; new ones below them join their units.

    Every rank gets rank 0's values, one parameter at a time. What is on the meta device there stays on it.
    """
    guards.watch_optimizers()
    honour_data_assignment()
    guard_parts()
    shorten_fused_steps()
    entries = [entry for entries in survey.units.values() for entry in entries]
    across = tensor_parallel.prepare(gate, grid, {entry.name: entry.param for entry in entries}, survey.model)
    tensors = {entry.name: entry.param.is_meta for entry in entries}
    tensors |= {name: buffer.is_meta for name, buffer in survey.model.named_buffers()}
    on_meta = set(gate.share([name for name, meta in tensors.items() if meta] if gate.rank == 0 else None)[0])
    sites, fresh = _make_sites(survey, grid, settings)
    for modules in survey.bundles:
        unit = sites[modules[0]].unit
        if unit is None or unit.grid.mesh != grid.mesh:
            gate.units_made += 1
            unit = Unit(zlib.crc32(f"unit {gate.units_made}".encode()), len(modules), grid, settings, gate.enroll)
            for module, section in zip(modules, unit.sections[-len(modules) :], strict=True):
                sites[module].unit, sites[module].section_index = unit, section.index
        for module in modules:
            sites[module].is_boundary = True
            for entry in survey.units[module]:
                _shard_parameter(gate, unit.sections[sites[module].section_index], entry, entry.name in on_meta, across)
        unit.reshaped()
        if not unit.whole.without_values():
            unit.place()
    _move_the_rest(gate, survey, fresh, settings, on_meta)
    for module, site in sites.items():
        _finish_site(module, site, survey.names[module])
        if module in fresh:
            site.recompute = settings.recompute and site.is_boundary and not site.is_root and _is_block(module)
        intercept(module, site, methods)
    _name_units(survey, sites)
    Parameters.changes += 1


def _make_sites(survey: Survey, grid: Grid, settings: Settings) -> tuple[dict[nn.Module, Site], set[nn.Module]]:
    """Returns all the sites, and the modules that no earlier call has covered."""
    sites, fresh = {}, set()
    covered = {inner for module in survey.names if (s := site_of(module)) and s.is_root for inner in module.modules()}
    for module, name in survey.names.items():
        site = site_of(module)
        if module not in covered:
            fresh.add(module)
        if site is None and (module is survey.model or next(module.parameters(), None) is not None):
            site = Site(module, name, grid, settings)
            if survey.exempt.get(module):
                site.exempt_dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), None)
        if site is not None:
            site.ignored |= {key for key, param in dict.items(site.parameters) if param in survey.ignored}
            sites[module] = site
    sites[survey.model].is_root = sites[survey.model].is_boundary = True
    return sites, fresh


def _finish_site(module: nn.Module, site: Site, name: str) -> None:
    """Names are relative to the outermost model so far."""
    site.name = name
    for key, param in list(dict.items(site.parameters)):
        if param is not None and (slot := successor(param)):  # it may be tied to one that an earlier call sharded
            dict.__setitem__(site.parameters, key, slot.param)
    site.parameters.bind()
    for key, slot in site.parameters.slots.items():
        if slot.homes[0][0] is site.parameters or len(slot.homes) == 1:
            slot.name = f"{name}.{key}".lstrip(".")
    if isinstance(module, nn.RNNBase):
        _torch.forget_cached_weights(module)


def _name_units(survey: Survey, sites: dict[nn.Module, Site]) -> None:
    members: dict[Unit, list[nn.Module]] = {}
    for module, site in sites.items():
        if site.unit is not None:
            members.setdefault(site.unit, []).append(module)
            site.unit.sections[site.section_index].name = site.name
    for unit, modules in members.items():
        unit.whole.name = survey.unit_name(modules)


def _is_block(module: nn.Module) -> bool:
    """Recomputing a lone layer saves nothing, and recomputing a unit of units would do their work twice more."""
    inner = [site for child in module.modules() if child is not module and (site := site_of(child))]
    return bool(inner) and not any(site.is_boundary for site in inner)


def _shard_parameter(gate: Gate, section: Section, entry: Entry, meta: bool, across: DeviceMesh | None) -> None:
    old, unit, grid = entry.param, section.unit, section.unit.grid
    spec = tensor_parallel.spec_at_rest(old, grid, across)
    piece = tensor_parallel.Piece(old) if isinstance(old, DTensor) else None
    if meta:
        shape = grid.rows(local(old).shape).local_shape
        param = as_parameter(torch.empty(shape, dtype=old.dtype, device="meta"), spec, old)
    else:
        param = as_parameter(_own_rows(unit, _from_rank_zero(gate, local(old))), spec, old)
        if old.grad is not None:
            grad = piece.gradient(old.grad) if piece else old.grad
            param.grad = _torch.make_dtensor(_own_rows(unit, _from_rank_zero(gate, grad)), spec)
    move_hooks(old, param)
    replaced[old] = weakref.ref(Slot(section, entry.name, param, entry.exempt, piece))
    if old.requires_grad:
        name = entry.name
        old.register_hook(lambda _: _refuse_stale(name))
    for module, key in entry.homes:
        dict.__setitem__(module._parameters, key, param)


def _refuse_stale(name: str) -> NoReturn:
    raise ShardingError(
        f"The loss depends on {name} as it was before sharding, a tensor that is no longer trained. Something kept "
        "it, in a list or a closure. Read it from its module each time."
    )


def _own_rows(unit: Unit, whole: Tensor) -> Tensor:
    rows = unit.grid.rows(whole.shape)
    part = whole[slice(*rows.span)] if rows.ranks > 1 else whole
    if unit.settings.offload:
        return unit.host_empty(part.shape, part.dtype).copy_(part)
    return part.clone()


def _from_rank_zero(gate: Gate, tensor: Tensor) -> Tensor:
    """Rank 0's values, contiguous, on this rank's device. `tensor` itself is left as it is."""
    if gate.rank == 0 or (gate.team.backend == "fake" and not tensor.is_meta):
        whole = tensor.detach().to(gate.device).resolve_conj().contiguous()
    else:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=gate.device)
    if gate.size > 1 and whole.numel():
        with gate.team.watch.waiting("shard"):
            dist.broadcast(whole.view(-1).view(torch.uint8), gate.ranks[0], group=gate.group)
    return whole


def _move_the_rest(gate: Gate, survey: Survey, fresh: set[nn.Module], settings: Settings, on_meta: set[str]) -> None:
    """Buffers get rank 0's values. Ignored parameters only move."""
    skipped = {id(buffer) for name, buffer in survey.model.named_buffers() if name in on_meta}
    done: dict[Tensor, Tensor] = {}
    for module in (module for module in survey.names if module in fresh):
        for key, buffer in module._buffers.items():
            if buffer is None or buffer in survey.untouched:
                continue
            if isinstance(buffer, DTensor):  # tensor parallelism has put it on its device
                if buffer not in survey.ignored and id(buffer) not in skipped:
                    local(buffer).copy_(_from_rank_zero(gate, local(buffer)))
                continue
            if buffer not in done:
                own = buffer in survey.ignored or buffer.layout is not torch.strided
                if id(buffer) in skipped or (own and buffer.is_meta):
                    own, value = True, buffer.to("meta")
                else:
                    value = buffer.to(gate.device) if own else _from_rank_zero(gate, buffer)
                if settings.precision.buffers and buffer.is_floating_point() and module not in survey.exempt:
                    value = value.to(settings.precision.buffers)
                stays = value.device == buffer.device and value.dtype == buffer.dtype
                if stays and not own and not torch.equal(buffer, value):
                    buffer.data = value  # the same object, for whoever else holds it
                done[buffer] = buffer if stays else value
            module._buffers[key] = done[buffer]
    for param in survey.ignored - survey.untouched:
        if isinstance(param, nn.Parameter) and not param.is_meta and param.device != gate.device:
            param.data = param.data.to(gate.device)
            param.grad = None if param.grad is None else param.grad.to(gate.device)
