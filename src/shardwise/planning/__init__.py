"""Predicting a job's memory and traffic, with no weights, no accelerator and no other ranks.

A hollow copy of the model (`outline`, `hollow`) runs one step (`trace`). That step is then replayed for each option
(`replay`), with the sizes that the engine's layout gives (`costs`).
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardwise import _torch
from shardwise.engine import Precision
from shardwise.errors import ShardingError
from shardwise.planning import costs
from shardwise.planning.costs import Group, MakeOptimizer
from shardwise.planning.outline import Outline, OutlinedUnit
from shardwise.planning.replay import Replay
from shardwise.planning.result import Option, Plan, PlannedUnit
from shardwise.planning.trace import Event, Step, Trace, Tracer, without_activations
from shardwise.selection import Selector
from shardwise.text import parse_bytes
from shardwise.transport.c10d import PointToPoint, Transport
from shardwise.transport.shared_memory import SharedMemory

__all__ = ["Option", "Plan", "PlannedUnit", "plan"]


def plan(
    model: nn.Module,
    batch: Tensor | tuple[Any, ...] | Mapping[str, Any] | Callable[[Any], Tensor] | None = None,
    *,
    ranks: int,
    memory: int | str | None = None,
    units: Selector | None = None,
    precision: Precision | None = None,
    optimizer: MakeOptimizer = torch.optim.AdamW,
    accumulate: bool = False,
    ranks_per_host: int = 8,
    host_memory: int | str = "1TiB",
    device: Literal["gpu", "cpu"] = "gpu",
    transport: Literal["auto", "c10d"] = "auto",
) -> Plan:
    """Predict each rank's memory and traffic, for every way to shard a model. It needs no other ranks.

        with torch.device("meta"):
            model = MyModel()
        print(shardwise.plan(model, torch.zeros(4, 2048, dtype=torch.long), ranks=64, memory="80GiB"))

    The model may be on any device, and is left as it is.

    Args:
        batch: One rank's input: a tensor, a tuple of arguments or a dict of keywords. Or a function that is given a
            stand-in for the model, calls it and returns the loss. Without any, activations are not counted.
        ranks: How many ranks the job has.
        memory: Of one rank: bytes, or text such as "80GiB".
        units: As for `shard`.
        precision: As for `shard`.
        optimizer: A function from parameters to an optimizer, such as its class.
        accumulate: Whether gradients are accumulated, and so are there throughout the forward.
        ranks_per_host: What strategy "hybrid" shards over.
        host_memory: Of one host, which its ranks offload to.
        device: Where the job will run, not where it is planned.
        transport: As for `shard`.
    """
    _check(model, precision, optimizer, device, transport, ranks=ranks, ranks_per_host=ranks_per_host)
    limit = None if memory is None else _bytes("memory", memory)
    host_limit = _bytes("host_memory", host_memory) // min(ranks, ranks_per_host)
    outline = Outline(model, units, precision or Precision())
    if not any(weight.trainable for unit in outline.units for weight in unit.weights):
        raise ValueError("Every parameter is frozen, so there is no training step to plan.")
    on_gpu, notes = device == "gpu", list[str]()
    traces = _traces(outline, batch, on_gpu, notes)
    given = {"units": "..." if units is not None else None, "precision": _source_of(precision)}
    given["transport"] = '"c10d"' if transport == "c10d" else None

    # Fastest first.
    splits = {"replicate": 1, "hybrid": min(ranks, ranks_per_host), "keep": ranks, "full": ranks}
    if ranks % splits["hybrid"]:
        del splits["hybrid"]
        notes.append(f'Strategy "hybrid" is left out: {ranks} ranks do not fill hosts of {ranks_per_host}.')

    @functools.cache
    def optimizer_cost(shards: int, on_gpu: bool) -> tuple[int, int]:
        return costs.optimizer_cost(outline.units, Group(shards, 1, Transport), optimizer, on_gpu)

    options = []
    for (strategy, shards), offload, recompute in itertools.product(splits.items(), (False, True), traces):
        in_one_host = transport == "auto" and 1 < shards <= ranks_per_host
        kind = Transport if on_gpu else SharedMemory if in_one_host else PointToPoint
        group = Group(shards, ranks // shards, kind, offload and on_gpu)
        state = optimizer_cost(shards, on_gpu and not offload)
        sizes = _sizes(outline, traces[recompute], group, state, strategy in ("keep", "replicate"), accumulate)
        chosen = {"strategy": f'"{strategy}"' * (strategy != "full"), "recompute": recompute, "offload": offload}
        arguments = [f"{name}={value}" for name, value in (chosen | given).items() if value]
        fits = None if limit is None else sizes["peak"] <= limit and sizes["host"] <= host_limit
        call = f"shardwise.shard({', '.join(['model', *arguments])})"
        options.append(Option(strategy, recompute, offload, **sizes, fits=fits, call=call))
    return Plan(ranks, limit, tuple(map(_describe, outline.units)), tuple(options), tuple(notes))


def _sizes(
    outline: Outline, trace: Trace, group: Group, optimizer: tuple[int, int], keep: bool, accumulate: bool
) -> dict[str, int]:
    gathers = {unit: costs.gather_cost(unit, group, keep) for unit in outline.units}
    reduces = {unit: costs.reduce_cost(unit, group) for event, unit in trace if event is Event.REDUCE}
    replay = functools.partial(Replay, gathers, reduces, keep=keep, offload=group.offload, accumulate=accumulate)
    # As in the engine, a first step shows the order in which later ones prefetch.
    first = replay().run([pair for pair in trace if pair[0] not in (Event.ALLOCATE, Event.FREE)])
    steady = replay(order=first.order).run(trace)
    shards = sum(costs.shard_bytes(unit, group) for unit in outline.units)
    gradients = sum(cost.gradient for cost in reduces.values())
    (state, scratch), host = optimizer, 0
    if group.offload:
        host = shards + gradients + state + scratch + costs.pinned_slack(outline.units, group)
        shards = gradients = state = scratch = 0
    shards += outline.buffer_bytes
    posted = [reduces[unit].mailbox for unit in first.reduced] * 2  # two mailboxes take turns, and only grow
    mailboxes = max(posted[::2], default=0) + max(posted[1::2], default=0)
    return {
        "shards": shards,
        "gradients": gradients,
        "optimizer": state,
        "scratch": scratch,
        "gathered": steady.gathered + mailboxes,
        "activations": steady.activations,
        "peak": shards + state + mailboxes + max(steady.peak, gradients + scratch),
        "host": host,
        "sent": sum(gathers[unit].sent for unit, _ in first.order) + sum(reduces[unit].sent for unit in first.reduced),
    }


def _traces(outline: Outline, batch: Any, on_gpu: bool, notes: list[str]) -> dict[bool, Trace]:
    """Without recomputation, and with it if the model allows."""
    if batch is None:
        notes.append("Activations are not counted, since there is no batch.")
        return dict.fromkeys((False, True), without_activations(outline.units))
    tracer, step = Tracer(outline, on_gpu), _step_of(batch)
    try:
        traces = {False: tracer.trace(step, recompute=False)}
    except Exception as error:
        raise ShardingError(
            f"The model could not take a step on this batch, with shapes alone: {type(error).__name__}: {error}\n"
            "Check that it trains on the batch, or plan without one, which leaves activations out."
        ) from error
    try:
        traces[True] = tracer.trace(step, recompute=True)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        notes.append(f"Recomputation is left out, since a block does not run the same way twice: {cause}")
    if tracer.guessed:
        notes.append("The model's path depends on values. They were made up, so experts get equal shares.")
    return traces


def _step_of(batch: Any) -> Step:
    if callable(batch):
        return batch  # type: ignore[no-any-return]
    kwargs = dict(batch) if isinstance(batch, Mapping) else {}
    args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else (batch,)

    def step(model: nn.Module) -> Any:
        # Copies, so that they count, and since a model may write to its input.
        copy = lambda tensor: tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)
        own_args, own_kwargs = _torch.tree_map_only(Tensor, copy, (args, kwargs))
        return _loss_of(model(*own_args, **own_kwargs))

    return step


def _loss_of(output: Any) -> Any:
    """The model's own loss, or else one made of its outputs."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None and dataclasses.is_dataclass(output):
        output = vars(output)
    leaves = _torch.tree_leaves(output if loss is None else loss)
    return sum(leaf.mean().real for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad)


def _describe(unit: OutlinedUnit) -> PlannedUnit:
    counts = [sum(w.shape.numel() for w in unit.weights if w.trainable or every) for every in (True, False)]
    return PlannedUnit(unit.name, counts[0], counts[1], sum(weight.whole_bytes for weight in unit.weights))


def _source_of(precision: Precision | None) -> str | None:
    if precision is None or precision == Precision():
        return None
    changed = {name: value for name, value in vars(precision).items() if value != getattr(Precision(), name)}
    arguments = (f"{name}={'...' if name == 'exempt' else value}" for name, value in changed.items())
    return f"shardwise.Precision({', '.join(arguments)})"


def _bytes(name: str, amount: object) -> int:
    if isinstance(amount, str):
        return parse_bytes(amount)
    if not isinstance(amount, int | float) or not 1 <= amount < float("inf"):
        raise ValueError(f'{name}={amount!r}: give a number of bytes, or text such as "80GiB".')
    return int(amount)


def _check(
    model: object, precision: object, optimizer: object, device: object, transport: object, **counts: object
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"shardwise.plan takes a torch.nn.Module, not a {type(model).__name__}.")
    if precision is not None and not isinstance(precision, Precision):
        raise TypeError(f"precision={precision!r}: give it as shardwise.Precision(compute=torch.bfloat16).")
    if not callable(optimizer):
        raise TypeError(f"optimizer={optimizer!r}: give what makes one from parameters, such as torch.optim.AdamW.")
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name}={count!r}: give a whole number, 1 or more.")
    for name, value, choices in (("device", device, ("gpu", "cpu")), ("transport", transport, ("auto", "c10d"))):
        if value not in choices:
            raise ValueError(f"{name}={value!r} is not known. Choose from {', '.join(map(repr, choices))}.")
