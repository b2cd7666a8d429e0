"""Choosing units from a model's structure and sizes."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from torch import nn

from shardwise.errors import ShardingError

Selector = nn.Module | type[nn.Module] | Iterable[nn.Module | type[nn.Module]] | Callable[[nn.Module], bool]

SMALL = 64 << 10  # bytes under which a lone layer is not worth collectives of its own
LARGE = 32 << 20  # and over which it always is
HUGE = 512 << 20  # a block over this is split further if it is itself made of blocks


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
