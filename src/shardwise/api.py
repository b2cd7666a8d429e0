"""The functions that users call."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise.engine.choose import Selector, select
from shardwise.engine.gathered import whole_weights
from shardwise.engine.install import install
from shardwise.engine.materialize import materialize
from shardwise.engine.passes import gate_of_unit, passes
from shardwise.engine.registry import all_gates, gate_of_mesh
from shardwise.engine.settings import Precision, Settings
from shardwise.engine.sites import Region, Site, site_of
from shardwise.engine.startup import grid_for, open_gate
from shardwise.engine.status import JOIN, Activity
from shardwise.engine.survey import Survey, agree, refuse_subclasses
from shardwise.engine.unit import Unit
from shardwise.errors import ShardingError
from shardwise.transport.watch import Watch

M = TypeVar("M", bound=nn.Module)

_CHOICES = {
    "transport": ("auto", "c10d"),
    "strategy": ("full", "keep", "replicate", "hybrid"),
    "backward_prefetch": ("pre", "post", None),
}


def shard(
    model: M,
    *,
    units: Selector | None = None,
    mesh: DeviceMesh | None = None,
    transport: Literal["auto", "c10d"] = "auto",
    strategy: Literal["full", "keep", "replicate", "hybrid"] = "full",
    precision: Precision | None = None,
    offload: bool = False,
    recompute: bool = False,
    divergent: bool = False,
    forward_prefetch: int = 1,
    backward_prefetch: Literal["pre", "post"] | None = "pre",
    ignore: Iterable[nn.Module | Tensor] = (),
    methods: Iterable[str] = (),
    init: Callable[[nn.Module], object] | bool = True,
    device: torch.device | str | int | None = None,
    warn_after: float | None = None,
) -> M:
    """Shard a model over the ranks, in place, and return it. Every rank must call this, with the same model.

        model = shardwise.shard(model)
        optimizer = torch.optim.AdamW(model.parameters())

    The model keeps its class, its names and its shapes. Its parameters become `DTensor`s with rank 0's values, on
    this rank's device. The process group is started if there is none. Calling it again shards the parameters that
    were added since (LoRA's, say), as the others are.

    Args:
        units: What is gathered together: modules, classes of modules, or a function from a module to a bool. By
            default, repeated blocks and large layers. The rest forms one more unit. `describe` shows the result.
        mesh: The ranks to shard over; by default all. With two dimensions, the first replicates.
        transport: "auto" uses shared memory between CPU ranks of one host. "c10d" always uses the process group.
        strategy: "full" frees whole weights after forward and gathers them again in backward. "keep" holds them
            until then (ZeRO-2). "replicate" does not shard. "hybrid" shards within each host.
        precision: The dtypes for mixed precision.
        offload: Keep shards, gradients and so optimizer state in host memory.
        recompute: Recompute each block's activations in backward instead of keeping them.
        divergent: Let ranks run different units, in any order and any number of times.
        forward_prefetch: How many gathers run ahead in forward.
        backward_prefetch: Whether the next gather starts before ("pre") or after ("post") a unit's gradients.
        ignore: Modules, parameters and buffers to leave to each rank. Their gradients are not averaged.
        methods: Methods that compute with weights although they are given no tensor, such as `sample(count)`.
        init: For what was built on the meta device. By default modules initialise themselves. A function is then
            called on each module, as by `model.apply`. False leaves it there, for `load` or `load_weights` to fill.
        device: Where to compute. By default this rank's accelerator, if there is one.
        warn_after: Seconds after which a waiting rank logs whom it waits for. By default the environment's
            SHARDWISE_WARN_AFTER, or 60.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"shardwise.shard takes a torch.nn.Module, not a {type(model).__name__}.")
    choices: dict[str, object] = {"transport": transport, "strategy": strategy, "backward_prefetch": backward_prefetch}
    _check_options(choices, precision, forward_prefetch)
    _set_patience(warn_after)
    if not (isinstance(init, bool) or callable(init)):
        raise TypeError(f"init={init!r}: give a function that takes a module, or False.")
    settings = Settings(
        keep_weights=strategy in ("keep", "replicate"),
        precision=precision or Precision(),
        offload=offload,
        recompute=recompute,
        divergent=divergent,
        forward_prefetch=forward_prefetch,
        backward_prefetch=backward_prefetch,
    )
    ignored = _ignored(model, ignore)
    refuse_subclasses(model, ignored)
    earlier = next(_roots(model), None)
    inherits = earlier and (mesh, transport, strategy, device, settings) == (None, "auto", "full", None, Settings())
    if earlier and inherits:
        gate, settings = gate_of_mesh(earlier.grid.mesh), earlier.settings
    else:
        gate = open_gate(model, mesh, device, offload)
    with gate.together("shard"):
        methods = _check_methods(model, methods)
        new_units = _new_units(model, units)
        survey = Survey(model, new_units, ignored, settings.precision, bundled=units is None)
        options = choices | vars(settings) | {"mesh": mesh and mesh.shape, "methods": methods}
        agree(gate, [*(f"{name}={value!r}" for name, value in options.items()), *survey.facts()])
        survey.check()
        if earlier and inherits:
            grid = earlier.grid
        else:
            split, share_memory = strategy != "replicate", transport == "auto"
            grid = grid_for(gate, mesh, hybrid=strategy == "hybrid", split=split, share_memory=share_memory)
        if earlier:
            _check_addition(survey, grid, settings)
        install(gate, survey, grid, settings, methods)
        if init is not False:
            materialize(model, None if init is True else init)
    return model


@contextlib.contextmanager
def gathered(module: nn.Module, *, write: bool = False, compute_dtype: bool = False) -> Iterator[None]:
    """Make a module's weights whole, outside the model's forward. Every rank must enter the block.

        with shardwise.gathered(model.head):
            loss = fused_cross_entropy(hidden, model.head.weight, labels)
        loss.backward()

    The weights are copies, and gradients flow through them to the shards.

    Args:
        write: On leaving, give every rank's shards the values that the copies have on rank 0. Without it, changing
            a copy is an error.
        compute_dtype: Under mixed precision, give the weights as the forward sees them and not as they are stored.
    """
    if write and compute_dtype:
        raise ValueError("write=True with compute_dtype=True would round the shards. Pass one of them.")
    site = site_of(module)
    label = f"gathered({site.name if site and site.name else type(module).__name__})"
    with whole_weights(module.modules(), label, write=write, stored=not compute_dtype):
        yield


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """Let ranks make different numbers of forwards and backwards. The model must be sharded with `divergent=True`.

        with shardwise.join(model):
            for batch in this_ranks_batches:
                model(batch).loss.backward()
        optimizer.step()

    A rank that is done serves the others, for every sharded model, until all have left. Gradients are summed over
    each rank's backwards and averaged over the ranks. Optimizer steps and collective calls inside are refused.
    """
    units = _units(model, "join")
    if not all(unit.settings.divergent for unit in units):
        raise ShardingError("shardwise.join needs a model that was sharded with divergent=True.")
    gates = [gate for gate in all_gates() if gate in map(gate_of_unit, units) and not gate.joined]
    if len(gates) > 1:
        raise ShardingError("shardwise.join needs all of the model to be sharded over the same ranks.")
    if not gates:
        yield
        return
    (gate,) = gates
    with gate.together("join"):
        pass
    gate.joined = True
    try:
        yield
        passes.pause()
    except BaseException as error:
        gate.joined = False
        passes.abandon_at(gate, Activity(JOIN, "join"), error)
        raise
    gate.joined = False
    with passes.running(Activity(JOIN, "join")), torch.no_grad():
        passes.gate(gate, divergent=True).flush()


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Send no gradients in the backwards of this block. The next backward outside it reduces their sum.

        with shardwise.no_sync(model):
            model(first).loss.backward()
        model(last).loss.backward()

    This trades memory for traffic: each rank holds whole gradients meanwhile. Accumulation works without it too.
    """
    before = [(unit.settings, unit.settings.sync) for unit in _units(model, "no_sync")]
    for settings, _ in before:
        settings.sync = False
    try:
        yield
    finally:
        for settings, sync in before:
            settings.sync = sync


def describe(model: nn.Module) -> str:
    """A table of a sharded model's units, for printing."""
    units = _units(model, "describe")
    rows = [("unit", "tensors", "parameters", "trainable", "whole MiB")]
    for unit in units:
        count = sum(slot.rows.numel for slot in unit.slots)
        trainable = sum(slot.rows.numel for slot in unit.slots if slot.param.requires_grad)
        nbytes = sum(slot.rows.numel * slot.compute_dtype.itemsize for slot in unit.slots)
        rows.append((unit.name, str(len(unit.slots)), f"{count:,}", f"{trainable:,}", f"{nbytes / 2**20:,.2f}"))
    width = max(len(row[0]) for row in rows)
    routes = units[0].grid.routes
    title = f"{len(units)} units, sharded over {routes.shards.size} of {routes.everyone.size} ranks"
    lines = [f"{row[0]:{width}}{row[1]:>9}{row[2]:>16}{row[3]:>16}{row[4]:>11}" for row in rows]
    return "\n".join([f"{title}, by {routes.shards.name}", *lines])


def _units(model: nn.Module, caller: str) -> list[Unit]:
    units = Region(model.modules()).units
    if not units:
        raise ShardingError(f"shardwise.{caller} needs a sharded model. Call shardwise.shard(model) first.")
    return units


def _roots(model: nn.Module) -> Iterator[Site]:
    return (site for module in model.modules() if (site := site_of(module)))


def _new_units(model: nn.Module, units: Selector | None) -> list[nn.Module]:
    """What an earlier call has divided into units is not divided again, unless the user says how."""
    covered = {inner for module in model.modules() if site_of(module) for inner in module.modules()}
    return [module for module in select(model, units) if units is not None or module not in covered]


def _check_options(choices: dict[str, object], precision: object, forward_prefetch: object) -> None:
    for name, value in choices.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name}={value!r} is not known. Choose from {', '.join(map(repr, _CHOICES[name]))}.")
    if precision is not None and not isinstance(precision, Precision):
        raise TypeError(f"precision={precision!r}: give it as shardwise.Precision(compute=torch.bfloat16).")
    if not isinstance(forward_prefetch, int) or forward_prefetch < 0:
        raise ValueError(f"forward_prefetch={forward_prefetch!r}: give the number of units, 0 or more.")


def _check_methods(model: nn.Module, methods: Iterable[str]) -> list[str]:
    names = [methods] if isinstance(methods, str) else sorted(methods)
    for name in names:
        if not any(callable(getattr(module, name, None)) for module in model.modules()):
            raise ValueError(f"methods names {name!r}, but no module of the model has such a method.")
    return names


def _check_addition(survey: Survey, grid: object, settings: Settings) -> None:
    if not survey.units:
        raise ShardingError("This model is already sharded, and has no new parameters. Call shardwise.shard once.")
    for module, entries in survey.units.items():
        site = site_of(module)
        if site and (site.grid is not grid or dataclasses.replace(site.settings, sync=True) != settings):
            raise ShardingError(
                f"{entries[0].name} would join a unit that is already sharded with other options. Call "
                "shardwise.shard(model) with no options, or with the same ones."
            )


def _ignored(model: nn.Module, ignore: Iterable[nn.Module | Tensor]) -> set[Tensor]:
    tensors: set[Tensor] = set()
    for one in [ignore] if isinstance(ignore, nn.Module | Tensor) else ignore:
        if not isinstance(one, nn.Module | Tensor):
            raise TypeError(f"ignore holds {one!r}, which is not a module, a parameter or a buffer.")
        tensors.update([one] if isinstance(one, Tensor) else [*one.parameters(), *one.buffers()])
    if not tensors <= {*model.parameters(), *model.buffers()}:
        raise ValueError("ignore holds something that is not part of the model.")
    return tensors


def _set_patience(seconds: float | None) -> None:
    given = os.environ.get("SHARDWISE_WARN_AFTER") if seconds is None else seconds
    if given is None:
        return
    with contextlib.suppress(TypeError, ValueError):
        if float(given) > 0:
            Watch.warn_after = float(given)
            return
    raise ValueError(f"warn_after (or SHARDWISE_WARN_AFTER) is {given!r}. Give a number of seconds above 0.")
