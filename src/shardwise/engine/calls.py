"""One gather of a section of a unit, and the whole weights that the model computes with."""

from __future__ import annotations

import functools
import itertools
import operator

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.engine.layout import bits
from shardwise.engine.nodes import Flow, Launch, track
from shardwise.engine.unit import Section, Slot
from shardwise.engine.weights import FrozenUnderAutocast, Whole, refuse_write


class Call:
    """The graph never refers to it, so its memory goes as soon as the pass lets go of it."""

    def __init__(self, section: Section, values: list[Tensor]) -> None:
        self.section = section
        self.unit = unit = section.unit
        self.values = dict(zip(bits(section.mask), _wrapped(section, values), strict=True))  # outside autograd
        self.has = section.mask  # the parameters that are in `values`
        self.stream = unit.grid.gather_lane.current()  # on which they are ready
        self.pins: list[Section] = []  # what each running module, and each `gathered` block, uses of it
        self.stays = False  # whether it outlives its pass, as `Settings.stay_whole` asks
        self.writable = False
        self.untrack()
        self.shard_versions = unit.versions()
        self._versions = list(map(_torch.version, self.values.values()))

    @property
    def copied(self) -> bool:
        """Whether the values take memory of their own, as opposed to being the shards themselves."""
        unit, slots = self.unit, self.section.slots
        if unit.settings.offload or unit.settings.precision.compute:
            return True
        return unit.mapping is None and any(slot.split for slot in slots)

    @property
    def awaited(self) -> bool:
        """Whether it is a bundle, some of whose modules have yet to run."""
        return self.section.members > 1 and self.to_come > 0

    def keep_only_pinned(self) -> None:
        """The shards of a bundle's other modules may be about to change."""
        self.has = functools.reduce(operator.or_, (section.mask for section in self.pins), 0)
        self.values = {index: self.values[index] for index in bits(self.has)}
        self._versions = list(map(_torch.version, self.values.values()))

    def untrack(self) -> None:
        self.weights: dict[int, Tensor] = {}
        self.covered = 0  # the parameters that are in `weights`,
        self.mask = 0  # and those of them that get gradients
        self.to_come = self.section.members  # the forwards that are expected to use it in this pass

    def track(self, among: int, launch: Launch, after: int | None) -> int | None:
        """Make these `weights`, whose gradients flow to the shards. See `nodes.track` for `after` and the result."""
        unit, values = self.unit, self.values
        tracked = {}
        if mask := unit.trainable(among):
            flow = Flow(unit, mask, self.shard_versions, launch)
            wholes, after = track(flow, lambda: [values[slot.index].detach() for slot in flow.slots], after)
            tracked = dict(zip(flow.slots, wholes, strict=True))
        for slot in map(unit.slots.__getitem__, bits(among)):
            weight = tracked[slot] if slot in tracked else values[slot.index].detach()
            if slot.piece:
                weight.__class__ = slot.piece.weight_class(not self.writable and _autocast_will_copy(slot))
            elif not self.writable and type(weight) is Tensor:  # a fake tensor must stay one
                weight.__class__ = FrozenUnderAutocast if slot not in tracked and _autocast_will_copy(slot) else Whole
            if slot.attributes:
                vars(weight).update(slot.attributes)
            self.weights[slot.index] = weight
        self.covered, self.mask = self.covered | among, self.mask & ~among | mask
        return after

    def check_unwritten(self) -> None:
        versions = list(map(_torch.version, self.values.values()))
        if versions == self._versions or self.writable:
            return
        written = next(itertools.compress(self.values, map(operator.ne, versions, self._versions)))
        self._versions = versions
        self.shard_versions = []  # so that it is not used again
        if self.unit.mapping:
            self.unit.mapping.discard_stray_writes()
        refuse_write(self.unit.slots[written].name)


def _wrapped(section: Section, values: list[Tensor]) -> list[Tensor]:
    if not section.unit.has_pieces:
        return values
    with _torch.outside_user_modes():
        return [s.piece.wrap(value) if s.piece else value for s, value in zip(section.slots, values, strict=True)]


def _autocast_will_copy(slot: Slot) -> bool:
    kind = slot.unit.grid.device.type
    return (
        torch.is_autocast_enabled(kind)
        and not slot.unit.settings.keep_weights
        and len(slot.rows.shape) > 1
        and slot.compute_dtype is torch.float32
    )
