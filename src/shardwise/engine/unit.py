"""Sharded parameters, and the units in which they are gathered."""

from __future__ import annotations

import copy
import itertools
import operator
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise import _torch
from shardwise.device import CPU, host_empty
from shardwise.engine.grid import Grid
from shardwise.engine.layout import bits, mask_of
from shardwise.engine.settings import Settings
from shardwise.transport.shared import Mapping, aligned

if TYPE_CHECKING:
    from shardwise.engine.tensor_parallel import Piece

_slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()  # by the id of the parameter
_requires_grad, _dtype = operator.attrgetter("requires_grad"), operator.attrgetter("dtype")
_is_meta = operator.attrgetter("is_meta")
_shared_whole, _whole_version = operator.attrgetter("shared_whole"), operator.attrgetter("whole_version")


def slot_of(tensor: object) -> Slot | None:
    slot = _slots.get(id(tensor))
    return slot if slot is not None and slot.param is tensor else None


def as_parameter(local: Tensor, spec: _torch.DTensorSpec, like: Tensor) -> nn.Parameter:
    param = nn.Parameter(_torch.make_dtensor(local, spec), requires_grad=like.requires_grad)
    vars(param).update(vars(like))
    return param


class Origin(NamedTuple):
    """Says of a storage that it holds a whole weight, in order, in this dtype."""

    slot: weakref.ref[Slot]  # a strong reference from a storage would be a cycle that the collector cannot see
    dtype: torch.dtype


class Slot:
    """One parameter. It outlives the tensor in it, which the user may replace or convert."""

    def __init__(self, section: Section, name: str, param: Tensor, exempt: bool, piece: Piece | None = None) -> None:
        self.section = section  # the smallest that has it
        self.unit = unit = section.unit
        self.index = len(unit.slots)
        self.name = name
        self.exempt = exempt  # from mixed precision
        self.piece = piece  # under tensor parallelism, the part of the parameter that the engine takes for all of it
        self.rows = unit.grid.rows(piece.shape if piece else param.shape)
        self.split = self.rows.ranks > 1
        self.dtype = param.dtype
        self.homes: list[tuple[dict[str, Any], str]] = []  # where modules keep it
        self.unsynced: Tensor | None = None  # the whole gradient that `no_sync` has kept back
        self.accounted_for = param.grad is not None  # whether a `.grad` of it can be the engine's work
        self.grad_seen: tuple[int, int] | None = None  # to notice a `zero_grad` meanwhile
        self.shared_rows: Tensor | None = None  # in shared memory: this rank's rows, and all the rows
        self.shared_whole: Tensor | None = None
        self.shared_address = 0  # of `shared_rows`
        self.mirrored = False  # the shard is elsewhere, and is copied to `shared_rows` for each pass
        self.whole_version = 0  # of `shared_whole`, as the engine left it
        self._origin = Origin(weakref.ref(self), self.dtype)
        for around in {section, unit.whole}:
            around.slots.append(self)
            around.mask |= 1 << self.index
        self.hold(param)
        unit.versions_shown.append(self.version)
        unit.has_pieces |= piece is not None

    def hold(self, param: Tensor) -> None:
        self.param = param
        self._identity = id(param) << 32
        here = slice(self.index, self.index + 1)
        self.unit.params[here], self.unit.identities[here] = [param], [self._identity]
        self.attributes = {name: value for name, value in vars(param).items() if name != "_is_param"}
        _slots[id(param)] = self
        for home, name in self.homes:
            dict.__setitem__(home, name, param)

    @property
    def version(self) -> int:
        """Changes when the parameter is written to, and when another tensor takes its place."""
        return self._identity + _torch.version(self.param)

    @property
    def local(self) -> Tensor:
        return _torch.local_of(self.param)

    @property
    def compute_dtype(self) -> torch.dtype:
        dtype = self.unit.settings.precision.compute
        return self.dtype if dtype is None else self._lowered(dtype)

    @property
    def reduce_dtype(self) -> torch.dtype:
        return self._lowered(self.unit.settings.precision.reduce)

    def _lowered(self, dtype: torch.dtype | None) -> torch.dtype:
        # One-byte floats are quantised weights, which mean nothing in another dtype without their scales.
        applies = dtype and not self.exempt and self.dtype.is_floating_point and self.dtype.itemsize > 1
        return dtype if dtype and applies else self.dtype

    def mark(self, whole: Tensor) -> Tensor:
        if self._origin.dtype is not whole.dtype:
            self._origin = self._origin._replace(dtype=whole.dtype)
        whole.untyped_storage().shardwise_origin = self._origin  # type: ignore[attr-defined]
        return whole

    def enter_shared_memory(self) -> None:
        """Put the shard's values where the other ranks read them, and the shard itself if no alias would notice."""
        assert self.shared_rows is not None
        if not self.local.is_meta:
            self.shared_rows.copy_(self.local)
        self.mirrored = not (self.local.is_cpu and _torch.is_sole_owner(self.local))
        if not self.mirrored:
            self.local.data = self.shared_rows


class Section:
    """What one gather makes whole: all of a unit, or, where several modules share one, a single module's parameters."""

    def __init__(self, unit: Unit, index: int, members: int) -> None:
        self.unit = unit
        self.index = index
        self.members = members  # the modules that it serves
        self.name = ""
        self.slots: list[Slot] = []
        self.mask = 0  # of `slots`

    def without_values(self) -> Slot | None:
        shards = map(_torch.local_of, map(self.unit.params.__getitem__, bits(self.mask)))
        return next(itertools.compress(self.slots, map(_is_meta, shards)), None)


class Unit:
    """Parameters that are gathered together. `uid` names it between ranks."""

    def __init__(self, uid: int, members: int, grid: Grid, settings: Settings, enroll: Callable[[Unit], None]) -> None:
        self.uid = uid
        self.grid = grid
        self.settings = settings
        self.whole = Section(self, 0, members)
        self.sections = [self.whole, *(Section(self, 1 + i, 1) for i in range(members) if members > 1)]
        self.slots = self.whole.slots
        # These are by slot too. Each pass looks at every parameter several times, and `map` does that the fastest.
        self.params: list[Tensor] = []
        self.identities: list[int] = []
        self.versions_shown: list[int] = []
        self.has_pieces = False
        self.layouts: dict[Any, Any] = {}  # messages, cached by what they are for
        self.mapping: Mapping | None = None
        self._shared: list[Slot] = []  # those that are in it
        self.placed = False  # whether the ranks have settled where its shards lie
        self.replicas_apart = False  # whether its gradients are still each replica's own
        self._copies = 0
        self._enroll = enroll
        enroll(self)

    @property
    def name(self) -> str:
        return self.whole.name

    def reshaped(self) -> None:
        """Call this when slots were added or changed their dtype. To the other ranks it is then a new unit."""
        self.uid = zlib.crc32(repr([slot.dtype for slot in self.slots]).encode(), self.uid)
        self.layouts.clear()
        self.placed = False

    def host_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return host_empty(shape, dtype, self.grid.device if self.settings.pin_memory else CPU)

    def trainable(self, among: int = -1) -> int:
        indexes = bits(among & self.whole.mask)
        return mask_of(itertools.compress(indexes, map(_requires_grad, map(self.params.__getitem__, indexes))))

    def versions(self) -> list[int]:
        return list(map(operator.add, self.identities, map(_torch.version, self.params)))

    def show_changes(self) -> None:
        """Pass the shards' changes on to the whole weights that are views of them, where autograd looks for them."""
        if self.grid.gathers_in_place and (versions := self.versions()) != self.versions_shown:
            views = []
            for slot in itertools.compress(self.slots, map(operator.ne, versions, self.versions_shown)):
                slot.whole_version += 1
                views.append(slot.local if slot.shared_whole is None else slot.shared_whole)
            self.versions_shown = versions
            torch.autograd.graph.increment_version(views)

    def refresh(self) -> bool:
        """Catch up with what the user has done to the parameters. Returns whether shards have left shared memory."""
        shards = list(map(_torch.local_of, self.params))
        if list(map(_dtype, shards)) != list(map(_dtype, self.slots)):
            for slot in self.slots:
                slot.dtype = slot.local.dtype
            self.reshaped()
        if not self.placed or self.mapping is None:
            return False
        versions = list(map(_torch.version, map(_shared_whole, self._shared)))
        if versions != list(map(_whole_version, self._shared)):
            self.mapping.discard_stray_writes()  # to a weight that a forward has returned
            for slot, version in zip(self._shared, versions, strict=True):
                slot.whole_version = version
        moved = False
        for slot in self._shared:
            if slot.mirrored:
                slot.enter_shared_memory()
            elif shards[slot.index].data_ptr() != slot.shared_address and slot.shared_address:
                moved = True  # the old shard may still be in use, so its memory cannot be
        return moved

    def place(self) -> None:
        """Lay each parameter's shards side by side in shared memory, if there is any. A collective call."""
        split = [slot for slot in self.slots if slot.split]
        sizes = [aligned(slot.rows.numel * slot.dtype.itemsize) for slot in split]
        self.mapping = mapping = self.grid.routes.shards.map(sum(sizes)) if split else None
        self._shared = split if mapping else []
        offset = 0
        for slot, size in zip(split, sizes, strict=True):
            rows, slot.mirrored, slot.shared_address = slot.rows, False, 0
            slot.shared_whole = slot.shared_rows = None
            if mapping:
                slot.shared_whole = slot.mark(mapping.tensor(offset, rows.shape, slot.dtype, writable=False))
                if rows.local_numel:
                    start = offset + rows.rank * rows.chunk * slot.dtype.itemsize
                    slot.shared_rows = mapping.tensor(start, rows.local_shape, slot.dtype, writable=True)
                    slot.shared_address = slot.shared_rows.data_ptr()
                    slot.enter_shared_memory()
            offset += size
        if mapping:
            self.grid.team.exchange(None, "setting up shared memory")  # all have written before any reads
        self.placed = True

    def __deepcopy__(self, memo: dict[int, Any]) -> Unit:
        self._copies += 1
        uid = zlib.crc32(f"copy {self._copies}".encode(), self.uid)
        settings = copy.deepcopy(self.settings, memo)
        twin = memo[id(self)] = Unit(uid, self.whole.members, self.grid, settings, self._enroll)
        for ours, theirs in zip(self.sections, twin.sections, strict=True):
            theirs.name = ours.name
        for slot in self.slots:
            if id(slot.param) not in memo:  # DTensor's own would copy the mesh and the gradient too
                old = slot.local
                local = (
                    self.host_empty(old.shape, old.dtype)
                    if old.is_cpu and self.settings.offload
                    else torch.empty_like(old)
                )
                memo[id(slot.param)] = as_parameter(local.copy_(old), _torch.spec_of(slot.param), slot.param)
            Slot(twin.sections[slot.section.index], slot.name, memo[id(slot.param)], slot.exempt, slot.piece)
        return twin
