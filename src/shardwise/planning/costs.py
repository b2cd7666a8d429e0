"""What each unit costs on rank 0, which holds the most rows, and what the optimizer does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise import _torch
from shardwise.device import SlabLayout
from shardwise.engine import Layout, choose_layout, messages
from shardwise.planning.hollow import DryRun, Geometry, Hollow, Memory
from shardwise.planning.outline import OutlinedUnit, Weight
from shardwise.transport.c10d import PointToPoint, Transport
from shardwise.transport.shared_memory import SharedMemory

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True)
class Group:
    """How the ranks share a model."""

    shards: int
    replicas: int
    transport: type[Transport]
    offload: bool = False

    def layout(self, weight: Weight) -> Layout:
        return choose_layout(tuple(weight.shape), self.shards, 0)


class GatherCost(NamedTuple):
    whole: int
    in_flight: int  # more, until it has arrived
    sent: int


class OptimizerCost(NamedTuple):
    state: dict[OutlinedUnit, int]
    scratch: int  # the most that a step holds beside the state
    unit_scratch: dict[OutlinedUnit, int]  # and a step of one unit alone
    can_fuse: bool  # it has a fused form, and is not that already
    elementwise: bool
    is_adam: bool


class ReduceCost(NamedTuple):
    gradient: int  # this rank's rows, as they are stored
    in_flight: int  # the rows as they arrive, and the whole gradients or their copies that are still read
    passing: int  # more, during the launch
    mailbox: int  # this rank's share of one, in shared memory
    sent: int


def shard_bytes(unit: OutlinedUnit, group: Group) -> int:
    return sum(math.prod(group.layout(weight).local_shape) * weight.dtype.itemsize for weight in unit.weights)


def pinned_slack(units: Sequence[OutlinedUnit], group: Group) -> int:
    """What offload's slabs hold beyond the shards and the gradients, which arrive in the opposite order."""
    weights = [weight for unit in units for weight in unit.weights]
    weights += [weight for weight in reversed(weights) if weight.trainable]
    sizes = [math.prod(group.layout(weight).local_shape) * weight.dtype.itemsize for weight in weights]
    layout = SlabLayout()
    for nbytes in sizes:
        layout.place(nbytes)
    return sum(layout.sizes) - sum(sizes)


def gather_cost(unit: OutlinedUnit, group: Group, keep: bool) -> GatherCost:
    """In shared memory a weight is only a view, unless the graph is to `keep` it beyond the forward."""
    whole, travelling = 0, []
    for index, weight in enumerate(unit.weights):
        rows, dtype = group.layout(weight), weight.compute_dtype
        at_hand = group.transport is SharedMemory if rows.ranks > 1 else not group.offload
        if not (at_hand and dtype is weight.dtype) or (keep and rows.ranks > 1):
            whole += rows.ranks * rows.chunk * dtype.itemsize
        if rows.ranks > 1 and not at_hand:
            travelling.append((index, dtype, rows.chunk, dtype.itemsize))
    packed = sent = 0
    for message in messages(travelling, group.transport.pack_below):
        nbytes = message.length * message.kind.itemsize
        packed += nbytes * group.shards * (len(message.members) > 1)
        sent += nbytes * (group.shards - 1)
    return GatherCost(whole, packed, sent)


def reduce_cost(unit: OutlinedUnit, group: Group) -> ReduceCost:
    weights = [weight for weight in unit.weights if weight.trainable]
    rows = [group.layout(weight) for weight in weights]
    kinds = [(weight.reduce_dtype, its.ranks) for weight, its in zip(weights, rows, strict=True)]
    sizes = ((index, kind, rows[index].chunk, kind[0].itemsize) for index, kind in enumerate(kinds))
    in_flight = passing = mailbox = sent = 0
    for message in messages(sizes, group.transport.pack_below):
        (dtype, ranks), first = message.kind, weights[message.members[0]]
        chunk = message.length * dtype.itemsize
        padded = group.transport is Transport and first.shape.numel() != message.length * ranks
        copy = chunk * ranks * (len(message.members) > 1 or first.compute_dtype is not dtype or padded)
        parts = chunk * max(ranks - 2, 0) * (group.transport is PointToPoint)  # the first peer's needs no room
        wholes = sum(weights[index].whole_bytes for index in message.members)
        # In shared memory, and before an all-reduce, the source is read within the launch.
        lingers = ranks > 1 and group.replicas == 1 and group.transport is not SharedMemory
        kept = (copy + parts) * lingers + wholes * (group.transport is Transport or (lingers and not copy))
        in_flight += chunk + kept
        passing += wholes + copy + parts - kept
        mailbox += chunk * (ranks - 1) * (group.transport is SharedMemory)
        alike = group.shards * group.replicas // ranks  # ranks that all-reduce these rows
        sent += chunk * (ranks - 1) + 2 * chunk * (alike - 1) // alike
    gradient = sum(its.chunk * weight.dtype.itemsize for weight, its in zip(weights, rows, strict=True))
    return ReduceCost(gradient, in_flight, passing, mailbox, sent)


class _Meter(DryRun):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def allocate(self, nbytes: int, func: Any, inputs: list[Tensor]) -> Memory:
        self.live += nbytes
        self.peak = max(self.peak, self.live)
        return Memory(nbytes, self._release)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):  # quantised state, which unpacks itself
            return NotImplemented
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _release(self, nbytes: int) -> None:
        self.live -= nbytes


def optimizer_cost(
    units: Sequence[OutlinedUnit], group: Group, make: MakeOptimizer, accelerator: bool
) -> OptimizerCost:
    """It steps one hollow shard of each shape."""

    def shard(weight: Weight) -> Geometry:
        return Geometry(group.layout(weight).local_shape, group.layout(weight).strides, 0, weight.dtype)

    shards = {unit: [shard(weight) for weight in unit.weights if weight.trainable] for unit in units}
    params: dict[Geometry, Any] = {one: Hollow.of(one, Memory()) for its in shards.values() for one in its}
    for layout, param in params.items():
        param.requires_grad_().grad = Hollow.of(layout, Memory())
    with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"), _Meter() as meter:
        optimizer = make(list(params.values()))
        for options in optimizer.param_groups:
            if accelerator and options.get("foreach", False) is None and not options.get("fused"):
                options["foreach"] = True  # torch's default there
        optimizer.step()
    # A foreach optimizer works on all its shards at once, and any other on one at a time.
    at_once: Any = sum if any(options.get("foreach") for options in optimizer.param_groups) else max
    each = (meter.peak - meter.live) / at_once([1, *(param.nbytes for param in params.values())])
    scratch = {unit: int(each * at_once([0, *(params[one].nbytes for one in its)])) for unit, its in shards.items()}
    state = {layout: _bytes_in(optimizer.state.get(param)) for layout, param in params.items()}
    optim = torch.optim
    return OptimizerCost(
        {unit: sum(map(state.__getitem__, its)) for unit, its in shards.items()},
        at_once(scratch.values()),
        scratch,
        can_fuse=optimizer.defaults.get("fused", True) is None and not optimizer.defaults.get("foreach"),
        elementwise=isinstance(optimizer, optim.SGD | optim.Adam | optim.RMSprop | optim.Adagrad)
        or type(optimizer).__module__.startswith("torchao."),
        is_adam=isinstance(optimizer, optim.Adam),
    )


def _bytes_in(tree: Any) -> int:
    tensors = [leaf for leaf in _torch.tree_leaves(tree) if isinstance(leaf, Tensor)]
    return sum(_bytes_in([getattr(one, name) for name in _torch.inner_tensors(one)]) or one.nbytes for one in tensors)
