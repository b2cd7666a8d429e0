"""The data movement of one gather and of one reduce."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.device import Lane
from shardwise.engine import spans
from shardwise.engine.buffers import Spares, fresh
from shardwise.engine.heap import heap
from shardwise.engine.layout import Message, bits, messages
from shardwise.engine.unit import Section, Slot, Unit
from shardwise.transport.c10d import Wait

T = TypeVar("T")


class Transfer(Generic[T]):
    """Work in flight.

    A subclass allocates its results in `__init__`, on the computing stream, and keeps them and its inputs until
    `result` has made that stream wait. What it allocates in `_start` belongs to the lane.
    """

    kind: str

    def __init__(self, unit: Unit, lane: Lane) -> None:
        self.unit = unit
        self._lane = lane
        self._owner = lane.current()  # of the results' memory
        self._wait: Wait | None = None
        self._mark: Any = None
        self._result: T | None = None
        if unit.grid.on_cpu:
            heap.keep_tight()

    def _start(self) -> Wait:
        raise NotImplementedError

    def _collect(self) -> T:
        raise NotImplementedError

    def _launch(self, nbytes: int) -> None:
        try:
            with spans.span(self.kind, self.unit, nbytes), self._watched(), self._lane.running():
                self._wait = self._start()
                if self._lane.has_stream:  # nothing blocks there, so all of it can be queued now
                    self._wait()
                    self._wait, self._mark = None, self._lane.mark()
        except BaseException:  # out of memory, say: what is queued already uses buffers that are about to be freed
            self._lane.wait(self._lane.mark())
            raise

    def result(self) -> T:
        if self._result is None:
            with spans.span(f"wait for {self.kind}", self.unit), self._watched(), self._lane.on(self._owner):
                if self._wait:
                    self._wait()
                    self._wait = None
                self._lane.wait(self._mark)
                self._result = self._collect()
        self._lane.lend(self._result, self._owner)
        return self._result

    def _watched(self) -> Any:
        return self.unit.grid.team.watch.waiting(f"{self.kind} {self.unit.name}")


class Gather(Transfer[list[Tensor]]):
    """Makes a section's parameters whole, in the compute dtype or else as `stored`, and then in memory of their own."""

    kind = "gather"

    def __init__(self, section: Section, stored: bool, spares: Spares) -> None:
        unit = section.unit
        super().__init__(unit, unit.grid.gather_lane)
        self._spares = spares
        self._buffers: dict[int, Tensor] = {}  # of the parameters that are sent: a padded chunk for each rank
        self._copies: list[tuple[Tensor, Tensor]] = []  # of those that are at hand, in another dtype or place
        lowered = unit.settings.precision.compute and not stored
        self._wholes = [self._whole(s, s.compute_dtype if lowered else s.dtype, stored) for s in section.slots]
        spares.let_go()
        if self._buffers or self._copies:
            self._launch(sum(buffer.nbytes for buffer in self._buffers.values()))
        else:
            self._result = self._wholes

    def _whole(self, slot: Slot, dtype: torch.dtype, private: bool) -> Tensor:
        at_hand = slot.shared_whole if slot.split else slot.local
        if at_hand is not None and at_hand.dtype is dtype and not private:
            if slot.split:
                return at_hand
            if at_hand.device == self.unit.grid.device and _fills_its_storage(at_hand):
                return slot.mark(at_hand.detach())
        rows, device = slot.rows, self.unit.grid.device
        buffer = (fresh if private else self._spares.take)((rows.ranks, rows.chunk), dtype, device)
        whole = buffer.as_strided(rows.shape, rows.strides).data  # no view, and with a version of its own
        if at_hand is None:
            self._buffers[slot.index] = buffer
        else:
            self._copies.append((whole, at_hand))
        return whole if private else slot.mark(whole)

    def _start(self) -> Wait:
        transport, slots = self.unit.grid.routes.shards, self.unit.slots
        copies, sent, packed = list(self._copies), [], []
        for message in self._messages():
            if len(message.members) == 1:
                buffer = self._buffers[message.members[0]]
            else:
                buffer = torch.empty(transport.size, message.length, dtype=message.kind, device=self.unit.grid.device)
                packed.append((message, buffer))
            sent.append(buffer.view(-1))
            for index, offset in zip(message.members, message.offsets, strict=True):
                rows = slots[index].rows
                own = buffer.as_strided(rows.local_shape, rows.strides, transport.rank * message.length + offset)
                copies.append((own, slots[index].local))
        _copy_all(copies)
        arrived = transport.all_gather(sent)

        def wait() -> None:
            arrived()
            for message, buffer in packed:
                targets = [self._buffers[index] for index in message.members]
                torch.split_with_sizes_copy(buffer, message.chunks, dim=1, out=targets)

        return wait

    def _messages(self) -> list[Message[torch.dtype]]:
        dtypes = tuple((index, buffer.dtype) for index, buffer in self._buffers.items())
        key = ("gather", dtypes)
        if key not in self.unit.layouts:
            sizes = ((index, dtype, self.unit.slots[index].rows.chunk, dtype.itemsize) for index, dtype in dtypes)
            self.unit.layouts[key] = messages(sizes, self.unit.grid.routes.shards.pack_below)
        return self.unit.layouts[key]  # type: ignore[no-any-return]

    def _collect(self) -> list[Tensor]:
        self._buffers, self._copies = {}, []
        return self._wholes


class Reduce(Transfer[dict[int, Tensor]]):
    """Averages whole gradients over the ranks and gives this rank's rows. A missing gradient counts as zeros."""

    kind = "reduce"

    def __init__(self, unit: Unit, mask: int, grads: dict[int, Tensor], apart: bool = False) -> None:
        super().__init__(unit, unit.grid.reduce_lane)
        self._apart = apart  # whether split parameters get their own replica's mean
        device = unit.grid.device
        self._grads = grads
        self._messages = self._layout(mask)
        self._chunks = [fresh((message.length,), message.kind[0], device) for message in self._messages]
        self._on_host: list[Tensor] = []
        if not unit.grid.on_cpu and unit.slots[self._messages[0].members[0]].local.is_cpu:
            self._on_host = [unit.host_empty(chunk.shape, chunk.dtype) for chunk in self._chunks]
        self._launch(sum(chunk.nbytes for chunk in self._chunks) * unit.grid.routes.shards.size)
        if not self._lane.has_stream:  # the transport holds what it has yet to read
            self._grads = {}

    def _layout(self, mask: int) -> list[Message[tuple[torch.dtype, bool]]]:
        unit = self.unit
        hooked = bool(unit.settings.reducer or unit.settings.after_reduce)  # hooks expect one call for a unit
        key = ("reduce", mask, unit.settings.precision.reduce, hooked)
        if key not in unit.layouts:
            slots = (unit.slots[index] for index in bits(mask))
            sizes = ((s.index, (s.reduce_dtype, s.split), s.rows.chunk, s.reduce_dtype.itemsize) for s in slots)
            unit.layouts[key] = messages(sizes, sys.maxsize if hooked else unit.grid.routes.shards.pack_below)
        return unit.layouts[key]  # type: ignore[no-any-return]

    def _start(self) -> Wait:
        settings = self.unit.settings
        waits = self._through(settings.reducer) if settings.reducer else self._through_transport()
        if settings.after_reduce:
            while waits:
                waits.pop(0)()  # now, so that a collective in the hook comes at the same point on each rank
            for chunk in self._chunks:
                settings.after_reduce(chunk)

        def wait() -> None:
            for one in waits:
                one()
            _copy_all(zip(self._on_host, self._chunks, strict=False))

        return wait

    def _through(self, reducer: Callable[[Tensor, Tensor], None]) -> list[Wait]:
        grid, shards = self.unit.grid, [_real(chunk) for chunk in self._chunks]
        for message, shard in zip(self._messages, shards, strict=True):
            source, whole = _real(self._flatten(message)), shard.new_zeros(grid.routes.shards.size, len(shard))
            (whole.view(-1)[: len(source)] if message.kind[1] else whole).copy_(source)  # unsplit: all to each rank
            reducer(whole.view(-1), shard)
        return [grid.routes.replicas.all_reduce(shards)] if grid.split and grid.routes.replicas.size > 1 else []

    def _through_transport(self) -> list[Wait]:
        routes = self.unit.grid.routes
        scale = 1 / (self.unit.settings.divide_by or routes.everyone.size)
        sources, scattered, replicated = [], [], []
        for message, chunk in zip(self._messages, self._chunks, strict=True):
            source = _real(self._flatten(message))
            if message.kind[1]:
                sources.append(source)
                scattered.append(_real(chunk))
            else:
                replicated.append(torch.mul(source, scale, out=_real(chunk)))
        waits = []
        if scattered and self._apart:
            waits.append(routes.shards.reduce_scatter(sources, scattered, scale * routes.replicas.size))
        elif scattered:
            waits.append(routes.shards.reduce_scatter(sources, scattered, scale))
            if routes.replicas.size > 1:
                waits.pop()()  # now, since a later launch could come at another point on each rank
                waits.append(routes.replicas.all_reduce(scattered))
        if replicated and routes.everyone.size > 1:
            waits.append(routes.everyone.all_reduce(replicated))
        return waits

    def _flatten(self, message: Message[tuple[torch.dtype, bool]]) -> Tensor:
        dtype, slots, device = message.kind[0], self.unit.slots, self.unit.grid.device
        grads = [self._grads.get(index) for index in message.members]
        rows = slots[message.members[0]].rows
        ranks = rows.ranks
        length = ranks * message.length if len(grads) > 1 or self.unit.grid.routes.shards.pads else rows.numel
        present = [grad for grad in grads if grad is not None]
        if not present:
            return torch.zeros(length, dtype=dtype, device=device)
        if len(grads) == 1:
            return _flat(present[0], dtype, length)
        alike = len({grad.dtype for grad in present}) == 1
        common = present[0].dtype if alike else dtype
        wholes = present
        if len(present) < len(grads) or not alike:
            wholes = [
                torch.zeros(slots[index].rows.shape, dtype=common, device=device) if grad is None else grad.to(common)
                for index, grad in zip(message.members, grads, strict=True)
            ]
        if ranks == 1:
            return torch.cat([whole.reshape(-1) for whole in wholes]).to(dtype)
        packed = torch.empty(ranks, message.length, dtype=dtype, device=device)
        return _torch.chunk_cat(wholes, 0, ranks, out=packed).view(-1)

    def _collect(self) -> dict[int, Tensor]:
        if self._on_host:
            self._lane.block(self._mark)
        shards, slots = {}, self.unit.slots
        for message, chunk in zip(self._messages, self._on_host or self._chunks, strict=True):
            dtype = chunk.dtype
            for index, offset in zip(message.members, message.offsets, strict=True):
                slot = slots[index]
                shard = chunk.as_strided(slot.rows.local_shape, slot.rows.strides, offset)
                shards[index] = shard if dtype is slot.dtype else shard.to(slot.dtype)
        self._grads, self._chunks, self._on_host = {}, [], []
        return shards


def _flat(grad: Tensor, dtype: torch.dtype, padded: int) -> Tensor:
    """If it has to be copied, it is padded in the same copy, which spares the transport a second one."""
    if grad.dtype is dtype and grad.is_contiguous():
        return grad.view(-1)
    flat = grad.new_empty(padded, dtype=dtype)
    flat[: grad.numel()].view_as(grad).copy_(grad)
    if padded > grad.numel():
        flat[grad.numel() :].zero_()
    return flat


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat.resolve_conj()).view(-1) if flat.is_complex() else flat


def _copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    targets, sources = [], []
    for target, source in pairs:
        if target.device == source.device:
            targets.append(target)
            sources.append(source)
        elif target.dtype is source.dtype:
            target.copy_(source, non_blocking=True)
        else:  # in one call, torch would convert on the host, into memory that is not pinned
            target.copy_(source.to(target.device, non_blocking=True))
    if targets:
        _torch.copy_each(targets, sources)
