"""Unsharding a group of parameters.

A large tensor is gathered straight into the memory that the model will read. Small ones are packed into one message
for each dtype, and copied out of it on arrival. What the storage can show as a view is not sent at all.
"""

import torch
from torch import Tensor

from shardwise.engine.comm.transfer import Transfer, copy_all
from shardwise.engine.layout.messages import Message, messages
from shardwise.engine.params import ParamGroup, Payload, ShardedParam
from shardwise.transport.c10d import Wait


class AllGather(Transfer[list[Tensor]]):
    """Gives one unsharded weight for each parameter of the group."""

    kind = "gather"

    def __init__(self, group: ParamGroup, *, private: bool, stored_dtype: bool) -> None:
        """A `private` result is a copy that may be written to. `stored_dtype` leaves out mixed precision's cast."""
        super().__init__(group.unit, group.unit.mesh.gather_stream)
        self._private = private
        # Each payload to send, with its parameter, that parameter's gathered tensors, and its index among them.
        self._sent: list[tuple[Payload, ShardedParam, list[Tensor], int]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []  # of what is at hand, but in another dtype or place
        self._gathered = []
        for param in group.params:
            shard, dtype = param.shard, param.dtype if stored_dtype else param.compute_dtype
            payloads, metadata = param.extension.pre_all_gather(shard, param.layout, dtype, stored_dtype)
            tensors: list[Tensor] = []
            for payload in payloads:
                view = self.unit.storage.views.get(param) if payload.shard is shard else None
                tensors.append(self._reserve(param, payload, view, tensors))
            self._gathered.append((param.extension, tensors, metadata))
        if self._sent or self._copies:
            self._launch(sum(buffer.nbytes for buffer in self._buffers()))
        else:
            self._result = self._collect()

    def _reserve(self, param: ShardedParam, payload: Payload, view: Tensor | None, tensors: list[Tensor]) -> Tensor:
        """The memory for the next of a parameter's `tensors`."""
        (shard, layout, dtype), device = payload, self.unit.mesh.device
        at_hand = view if layout.ranks > 1 else shard
        if at_hand is None:
            self._sent.append((payload, param, tensors, len(tensors)))
            return torch.empty(layout.ranks, layout.chunk, dtype=dtype, device=device)
        if at_hand.dtype is dtype and not self._private:
            if at_hand is view:
                return view
            if shard.device == device and shard.is_contiguous() and shard.nbytes == shard.untyped_storage().nbytes():
                return param.mark(shard.detach(), len(tensors))
        copy = torch.empty(layout.shape, dtype=dtype, device=device)
        self._copies.append((copy, at_hand))
        return copy if self._private else param.mark(copy, len(tensors))

    def _buffers(self) -> list[Tensor]:
        return [tensors[index] for _, _, tensors, index in self._sent]

    def _start(self) -> Wait:
        transport, buffers = self.unit.mesh.shards, self._buffers()
        copies, outgoing, packed = list(self._copies), [], []
        for message in self._messages():
            if len(message.members) == 1:
                buffer = buffers[message.members[0]]
            else:
                buffer = torch.empty(transport.size, message.length, dtype=message.kind, device=self.unit.mesh.device)
                packed.append((message, buffer))
            outgoing.append(buffer.view(-1))
            for member, offset in zip(message.members, message.offsets, strict=True):
                shard, layout, _ = self._sent[member][0]
                copies.append((layout.shard_in(buffer, transport.rank * message.length + offset), shard))
        copy_all(copies)
        arrived = transport.all_gather(outgoing)

        def wait() -> None:
            arrived()
            for message, buffer in packed:
                targets = [buffers[member] for member in message.members]
                torch.split_with_sizes_copy(buffer, message.chunks, dim=1, out=targets)

        return wait

    def _messages(self) -> list[Message[torch.dtype]]:
        key = tuple((payload.dtype, payload.layout.chunk) for payload, *_ in self._sent)
        if key not in self.unit.messages:
            sizes = ((member, dtype, chunk, dtype.itemsize) for member, (dtype, chunk) in enumerate(key))
            self.unit.messages[key] = messages(sizes, self.unit.mesh.shards.pack_below)
        return self.unit.messages[key]  # type: ignore[no-any-return]

    def _collect(self) -> list[Tensor]:
        for payload, param, tensors, index in self._sent:
            unsharded = payload.layout.from_chunks(tensors[index]).data  # no view, and with a version of its own
            tensors[index] = unsharded if self._private else param.mark(unsharded, index)
        weights = [extension.post_all_gather(tensors, metadata) for extension, tensors, metadata in self._gathered]
        self._sent, self._copies, self._gathered = [], [], []
        return weights
