"""One call of either FSDP interface, as the engine takes it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Literal

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise.engine.gate import Gate
from shardwise.engine.install import install
from shardwise.engine.settings import Settings
from shardwise.engine.sites import Site, site_of
from shardwise.engine.startup import grid_for
from shardwise.engine.survey import Survey, agree
from shardwise.engine.unit import Slot
from shardwise.errors import ShardingError

Transport = Literal["auto", "c10d"]


def shard_unit(
    gate: Gate,
    module: nn.Module,
    settings: Settings,
    *,
    mesh: DeviceMesh | None,
    transport: Transport,
    ignored: Collection[Tensor] = (),
    hybrid: bool = False,
    split: bool = True,
    share_buffers: bool = False,
    prepare: Callable[[], None] = lambda: None,
    exempts: Callable[[nn.Parameter], bool] = lambda _: False,  # from mixed precision
) -> Site:
    """Make one unit of what earlier calls have left of `module`. Unlike `shardwise.shard`, this may be nothing."""
    if transport not in ("auto", "c10d"):
        raise ValueError(f"transport={transport!r} is not known. Choose from 'auto', 'c10d'.")
    site = site_of(module)
    if site and site.is_root:
        raise ShardingError(
            f"This {type(module).__name__} is already sharded. Shard each module once, inner ones first."
        )
    outer = site and site.settings
    if site and any(slot.unit.settings is outer for m in module.modules() for slot in _slots(m)):
        raise ShardingError(
            f"{site.name or type(module).__name__} is inside a module that is already sharded. Shard inner ones first."
        )
    with gate.together("shard"):
        prepare()
        for inner in filter(None, map(site_of, module.modules())) if site else ():
            if inner.settings is outer:  # an earlier call, further out, ignored this module
                inner.settings = settings
                inner.ignored.clear()
        # Ranks keep their own buffers unless asked, as in torch: a buffer may be this rank's on purpose.
        survey = Survey(module, (), {*ignored, *(() if share_buffers else module.buffers())}, settings.precision)
        survey.untouched = set(ignored)
        for entry in (entry for entries in survey.units.values() for entry in entries):
            entry.exempt |= exempts(entry.param)
        options = vars(settings) | {"mesh": mesh and mesh.shape, "hybrid": hybrid, "split": split}
        options |= {"transport": transport, "sync_module_states": share_buffers}
        agree(gate, [*(f"{name}={value!r}" for name, value in options.items()), *survey.facts()])
        survey.check()
        grid = grid_for(gate, mesh, hybrid=hybrid, split=split, share_memory=transport == "auto")
        install(gate, survey, grid, settings)
    for inner in filter(None, map(site_of, module.modules())):
        inner.settings.divergent |= settings.divergent  # it concerns the whole program, so one call can say it for all
        if inner.settings is settings:
            inner.grid = grid
    site_at(module).moves_inputs = gate.device.type != "cpu"
    return site_at(module)


def _slots(module: nn.Module) -> Iterable[Slot]:
    site = site_of(module)
    return site.parameters.slots.values() if site else ()


def site_at(module: nn.Module) -> Site:
    site = site_of(module)
    assert site is not None
    return site


def own_modules(module: nn.Module, is_other: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """`module` and what is under it, breadth first, short of those that `is_other` picks."""
    found = {module: None}
    queue = [module]
    for parent in queue:
        children = [child for child in parent.children() if child not in found and not is_other(child)]
        found.update(dict.fromkeys(children))
        queue += children
    return queue
