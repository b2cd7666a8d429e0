"""What the engine keeps on each module, and how a module's parameter names come to mean whole weights."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.grid import Grid
from shardwise.engine.passes import passes
from shardwise.engine.settings import Settings
from shardwise.engine.state import add_state_dict_hooks
from shardwise.engine.unit import Section, Slot, Unit, slot_of
from shardwise.engine.weights import refuse_write
from shardwise.errors import ShardingError

SITE = "_shardwise"


def site_of(module: nn.Module) -> Site | None:
    return vars(module).get(SITE)


class Parameters(dict[str, Any]):
    """A module's `_parameters`. At rest it gives shards and never communicates. During a pass it gathers."""

    changes = 0  # counts, for all modules, what makes a cached `Region` stale

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.slots: dict[str, Slot] = {}

    def bind(self) -> None:
        """Find out anew which names hold sharded parameters."""
        for name, slot in self.slots.items():
            slot.homes = [home for home in slot.homes if home[0] is not self or home[1] != name]
        self.slots = {name: found for name, value in dict.items(self) if (found := slot_of(value))}
        for name, slot in self.slots.items():
            slot.homes.append((self, name))

    @_torch.untraced
    def __getitem__(self, name: str) -> Any:
        value, slot = super().__getitem__(name), self.slots.get(name)
        if slot is not None and slot.param is value and passes.computing():
            return passes.read(slot)
        return value

    @_torch.never_compiled_itself
    def items(self) -> Any:
        # Every `parameters()` and `zero_grad` comes here for each module, and keeping the compiler out takes time.
        if torch.compiler.is_dynamo_compiling() or passes.depth or _torch.in_backward():
            return self._items_in_a_pass()
        return dict.items(self)

    @_torch.untraced
    def _items_in_a_pass(self) -> Any:
        # In a method that only happens to take a tensor, code under no_grad is after the shards: a moving average.
        if passes.computing() and (passes.lists_whole or torch.is_grad_enabled()):
            return list(self._listed())  # now, while the compiler is kept out
        return super().items()

    def _listed(self) -> Iterator[tuple[str, Any]]:
        for name, value in super().items():
            slot = self.slots.get(name)
            yield name, passes.listed(slot) if slot is not None and slot.param is value else value

    def __setitem__(self, name: str, value: Any) -> None:
        slot = self.slots.get(name)
        super().__setitem__(name, value)
        Parameters.changes += 1
        if slot is not None and isinstance(value, DTensor) and not slot_of(value) and _alike(value, slot.param):
            slot.hold(value)  # as `load_state_dict(assign=True)` does; what was tied stays tied
        self.bind()

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        Parameters.changes += 1
        self.bind()

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameters:
        twin = memo[id(self)] = Parameters({})
        for slot in self.slots.values():
            copy.deepcopy(slot.unit, memo)
        dict.update(twin, {name: copy.deepcopy(value, memo) for name, value in super().items()})
        twin.bind()
        return twin


def _alike(one: DTensor, other: Tensor) -> bool:
    ours, theirs = _torch.spec_of(one), _torch.spec_of(other)
    return one.shape == other.shape and ours.placements == theirs.placements and ours.mesh == theirs.mesh


class Site:
    def __init__(self, module: nn.Module, name: str, grid: Grid, settings: Settings) -> None:
        self.name = name
        self.grid = grid
        self.settings = settings
        self.parameters = Parameters(module._parameters)
        self.unit: Unit | None = None
        self.section_index = 0  # of its own parameters, in `unit`
        self.is_root = False  # of a `shard` call
        self.is_boundary = False  # a root or a unit's module: what is below it is gathered when it is called
        self.recompute = False
        self.exempt_dtype: torch.dtype | None = None  # set where a module is exempt from mixed precision
        self.casts_inputs = False
        self.moves_inputs = False  # to the device, when its forward is the outermost
        self.ignored: set[str] = set()
        self.own_methods: dict[str, Callable[..., Any]] = {}  # those that were set on the instance
        self.shadowed: set[str] = set()
        self.region: Region | None = None
        self.outline: Outline | None = None
        add_state_dict_hooks(module)
        vars(module).update({SITE: self, "_parameters": self.parameters})

    def __getstate__(self) -> dict[str, Any]:
        if passes.blocks or passes.forwards:
            raise ShardingError(
                "A sharded model cannot be copied while its weights are gathered. Copy it outside its forward and "
                "outside `gathered`; for a plain copy, load its state dict from inside `gathered` into a new model."
            )
        return vars(self) | {"region": None, "outline": None}


class Outline:
    """A model's tree of modules at one time, to notice cheaply that it has changed."""

    def __init__(self, model: nn.Module) -> None:
        self._changes = Parameters.changes
        self._views = [module._modules.values() for module in model.modules()]
        self._children = list(map(tuple, self._views))

    def holds(self) -> bool:
        return self._changes == Parameters.changes and list(map(tuple, self._views)) == self._children


class Filled(NamedTuple):
    """What `Region.fill` has done."""

    before: list[dict[str, Any]]  # each module's `_parameters`
    values: list[Any]  # all that is in the dicts that took their places


class Region:
    """Modules whose weights are put in place together."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.changes = Parameters.changes
        sited = [(module, site) for module in dict.fromkeys(modules) if (site := site_of(module))]
        self._states = [vars(module) for module, _ in sited]
        self._parameters = [site.parameters for _, site in sited]
        self._homes = [(i, *home) for i, its in enumerate(self._parameters) for home in its.slots.items()]
        self._recurrent = [module for module, _ in sited if isinstance(module, nn.RNNBase)]
        self.masks: dict[Section, int] = {}  # its parameters in each section
        for _, _, slot in self._homes:
            self.masks[slot.section] = self.masks.get(slot.section, 0) | 1 << slot.index
        self.units = list({section.unit: None for section in self.masks})

    @classmethod
    def below(cls, module: nn.Module) -> Region:
        """The module, and what is under it down to the next units."""
        modules = [module]
        for parent in modules:
            modules += [child for child in parent.children() if (site := site_of(child)) and not site.is_boundary]
        return cls(modules)

    def fill(self, weights: dict[Section, dict[int, Tensor]], lower: bool) -> Filled:
        """Give each module a plain dict of whole weights, which is fast to read and which dynamo can trace.

        With `lower`, those that a `gathered` block holds as they are stored are converted to the compute dtype.
        """
        before = list(map(_parameters_in, self._states))
        wholes = list(map(dict.copy, before))
        for i, name, slot in self._homes:
            if before[i] is self._parameters[i]:
                wholes[i][name] = weights[slot.section][slot.index]
            if lower and wholes[i][name].dtype is slot.dtype is not slot.compute_dtype:
                wholes[i][name] = wholes[i][name].to(slot.compute_dtype)
        self._put(wholes)
        return Filled(before, _values(wholes))

    def restore(self, filled: Filled, check: bool) -> None:
        now = list(map(_parameters_in, self._states))
        self._put(filled.before)
        for module in self._recurrent:
            _torch.forget_cached_weights(module)
        values = _values(now)
        if check and (len(values) != len(filled.values) or any(map(operator.is_not, values, filled.values))):
            refuse_write(self._replaced(filled, now))

    def _put(self, dicts: list[dict[str, Any]]) -> None:
        for state, parameters in zip(self._states, dicts, strict=True):
            state["_parameters"] = parameters

    def _replaced(self, filled: Filled, now: list[dict[str, Any]]) -> str:
        values = iter(filled.values)
        for own, before, whole in zip(self._parameters, filled.before, now, strict=True):
            given = dict(zip(before, values, strict=False))
            for name in given | whole:
                if whole.get(name, self) is not given.get(name, self):
                    return own.slots[name].name if name in own.slots else f"The parameter {name!r}"
        return "A parameter"


_parameters_in: Callable[[dict[str, Any]], dict[str, Any]] = operator.itemgetter("_parameters")


def _values(dicts: Iterable[dict[str, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(map(dict.values, dicts)))
