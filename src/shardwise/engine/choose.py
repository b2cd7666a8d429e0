"""Choosing units from a model's structure and sizes."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

from torch import nn

from shardwise.errors import ShardingError

Selector = nn.Module | type[nn.Module] | Iterable[nn.Module | type[nn.Module]] | Callable[[nn.Module], bool]

SMALL = 64 << 10  # bytes under which a lone layer is not worth collectives of its own
LARGE = 32 << 20  # and over which it always is
HUGE = 512 << 20  # a block over this is split further if it is itself made of blocks
BUNDLE = 8 << 20  # small blocks share a unit up to this size,
BUNDLE_SHARE = 16  # and up to this fraction of the model, so that a small model is still a sharded one
MOST_MEMBERS = 8  # more would save little, and each one's call checks them all


def select(model: nn.Module, units: Selector | None) -> list[nn.Module]:
    """The modules, other than the model itself, that become units."""
    if units is None:
        return choose(model)
    modules = list(model.modules())
    if callable(units) and not isinstance(units, nn.Module | type):
        return [module for module in modules[1:] if units(module)]
    is_collection = isinstance(units, nn.ModuleList) or not isinstance(units, nn.Module | type)
    if isinstance(units, str) or (is_collection and not isinstance(units, Iterable)):
        raise TypeError(f"units={units!r}: give modules, classes of modules, or a function from a module to a bool.")
    chosen: set[nn.Module] = set()
    known = set(modules)
    for one in units if is_collection else [units]:  # type: ignore[union-attr]
        if not isinstance(one, nn.Module | type):
            raise TypeError(f"units holds {one!r}, which is neither a module nor a class of modules.")
        found = {module for module in modules if isinstance(module, one)} if isinstance(one, type) else {one} & known
        if not found:
            what = f"no {one.__name__}" if isinstance(one, type) else f"not got that {type(one).__name__}"
            raise ShardingError(f"units names something that is not there: the model has {what}.")
        chosen |= found
    return [module for module in modules[1:] if module in chosen]


def choose(model: nn.Module) -> list[nn.Module]:
    """Repeated blocks, and the large layers outside them, such as embeddings and heads.

    A block is not split, since what is inside it may depend on the data, as a choice of experts does.
    """
    size = functools.cache(lambda module: _bytes(module.parameters()))
    blocks = list(dict.fromkeys(_blocks(model, size, size(model))))
    inside = {module for block in blocks for module in block.modules()}
    inside |= {module for name, parent in model.named_modules() if _is_experts(name) for module in parent.modules()}
    enough = max(SMALL, min(LARGE, max(map(size, blocks), default=size(model) // 8) // 2))
    layers = {m for m in model.modules() if m not in inside and _bytes(m.parameters(recurse=False)) >= enough}
    chosen = layers.union(blocks)
    return [module for module in model.modules() if module in chosen and module is not model]


def bundle(model: nn.Module, chosen: Collection[nn.Module]) -> dict[nn.Module, nn.Module]:
    """Small neighbours that are to share a unit, each with the first of them.

    A unit costs messages and host time whatever its size, and a narrow block computes for too short to hide them.
    """
    limit, units = min(BUNDLE, _bytes(model.parameters()) // BUNDLE_SHARE), set(chosen)
    firsts: dict[nn.Module, nn.Module] = {}
    for parent in model.modules():
        members: list[nn.Module] = []
        total = 0
        for child in (child for child in parent.children() if child in units and child not in firsts):
            size = _bytes(child.parameters())
            if total + size > limit or len(members) == MOST_MEMBERS:
                members, total = [], 0
            members.append(child)
            total += size
            firsts[child] = members[0]
    return firsts


def _blocks(parent: nn.Module, size: Callable[[nn.Module], int], total: int) -> Iterator[nn.Module]:
    children = {name: child for name, child in parent.named_children() if size(child) and not _is_experts(name)}
    family = {name: (type(child), re.sub(r"\d+", "", name)) for name, child in children.items()}
    members = Counter(family.values())
    for name, child in children.items():
        if members[family[name]] == 1 and not isinstance(parent, nn.ModuleList):
            yield from _blocks(child, size, total)
        elif not any(map(size, child.children())):
            if size(child) >= min(SMALL, total // 16):
                yield child
        else:
            # A Sequential runs all its children, so a stage of blocks is safe to split.
            is_stage = isinstance(child, nn.Sequential) or size(child) > HUGE
            inner = list(_blocks(child, size, total)) if is_stage else []
            yield from inner if any(any(map(size, block.children())) for block in inner) else [child]


def _is_experts(name: str) -> bool:
    return "expert" in name.rpartition(".")[2].lower()


def _bytes(params: Iterable[nn.Parameter]) -> int:
    return sum(param.numel() * param.element_size() for param in params if not nn.parameter.is_lazy(param))
