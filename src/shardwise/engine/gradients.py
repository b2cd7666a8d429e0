"""Gradients that autograd does not carry to `.grad` by itself.

These are the ones that `no_sync` keeps back, and the shards of parameters that only other ranks used. Whether any
rank used a parameter is known on the hosts, so settling that costs no device synchronisation.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.engine import replicas
from shardwise.engine.layout import bits, mask_of
from shardwise.engine.transfers import Reduce
from shardwise.engine.unit import Slot, Unit


def as_gradient(slot: Slot, shard: Tensor) -> Tensor:
    slot.accounted_for = True
    return _torch.make_dtensor(shard, _torch.spec_of(slot.param))


def unless_first(param: Tensor, grad: Tensor | None) -> Tensor | None:
    """Keep autograd from storing a parameter's first gradient. Returns what it is still to accumulate.

    Its `detach` of a DTensor takes 30 microseconds. And torch 2.11 copies one whose rows do not divide by gathering
    it, in a collective that ranks which diverge would not make together.
    """
    if grad is None or not (param.is_leaf and param.grad is None and param.requires_grad):
        return grad
    dtype = param.grad_dtype or grad.dtype
    if dtype is grad.dtype and not any(_torch.gradient_hooks(param)):
        param.grad = grad
        return None
    if _torch.local_of(grad).numel() * _torch.spec_of(grad).num_shards != grad.numel():
        param.grad = _torch.make_dtensor(torch.zeros_like(_torch.local_of(grad)), _torch.spec_of(grad)).to(dtype)
    return grad


class Ledger:
    """The reduces of one round. One is in flight at a time, which bounds memory and suits shared memory's mailboxes."""

    def __init__(self) -> None:
        self.used = 0  # a bit for each parameter of each reduce: whether this rank had a gradient for it
        self._next_bit = 0
        self._in_flight: tuple[Reduce, int, int] | None = None  # with its unclaimed parameters, and their first bit
        self._unclaimed: dict[Slot, tuple[Tensor, int]] = {}  # the sum of shards, and the bits that would justify it
        self._claimed: set[Slot] = set()

    def reduce(self, unit: Unit, mask: int, grads: dict[int, Tensor]) -> Reduce:
        """Launch a reduce. The caller takes the shards of `grads` from it; the ledger looks after the others."""
        self.land()
        kept = {index: whole for index in bits(mask) if (whole := unit.slots[index].unsynced) is not None}
        totals = grads | {index: whole.add_(grads[index]) if index in grads else whole for index, whole in kept.items()}
        reduce = Reduce(unit, mask, totals, replicas.stay_apart(unit))
        for index in kept:
            unit.slots[index].unsynced = None
        own = mask_of(grads)
        self._in_flight = (reduce, mask & ~own, self._next_bit)
        self._claimed.update(map(unit.slots.__getitem__, grads))
        self.used |= (own | mask_of(kept)) << self._next_bit
        self._next_bit += len(unit.slots)
        return reduce

    def reduce_for_caller(self, unit: Unit, mask: int, grads: dict[int, Tensor]) -> Reduce:
        """Launch a reduce that has nothing to do with `.grad`."""
        self.land()
        reduce = Reduce(unit, mask, grads)
        self._in_flight = (reduce, 0, 0)
        return reduce

    def land(self) -> None:
        if self._in_flight is None:
            return
        reduce, unclaimed, first_bit = self._in_flight
        shards = reduce.result()
        self._in_flight = None
        for index in bits(unclaimed):
            slot, shard, bit = reduce.unit.slots[index], shards.pop(index), 1 << (first_bit + index)
            earlier, its_bits = self._unclaimed.get(slot, (None, 0))
            self._unclaimed[slot] = (shard if earlier is None else earlier.add_(shard), its_bits | bit)
        for slot in self._claimed.intersection(self._unclaimed):  # these get a gradient anyway: no need to hold two
            grad = slot.param.grad
            # With offload, another of autograd's threads may be accumulating into it.
            if grad is not None and not slot.unit.settings.offload and not any(_torch.gradient_hooks(slot.param)):
                _torch.local_of(grad).add_(self._unclaimed.pop(slot)[0])

    def settle(self, used_anywhere: int) -> None:
        """Accumulate the shards that some rank had a gradient for. The other parameters keep `grad=None`."""
        unclaimed = self._unclaimed.items()
        due = {s: shard for s, (shard, mask) in unclaimed if mask & used_anywhere or s.unit.settings.zero_unused}
        self._unclaimed = {}
        grads = {s.param: unless_first(s.param, as_gradient(s, due[s])) for s in due if s.param.requires_grad}
        if rest := {param: grad for param, grad in grads.items() if grad is not None}:
            torch.autograd.backward(list(rest), list(rest.values()))  # so that the parameters' hooks run


def keep_back(unit: Unit, grads: dict[int, Tensor]) -> None:
    """Add whole gradients to those that wait for the next reduce."""
    for index, grad in grads.items():
        slot = unit.slots[index]
        if slot.unsynced is None:
            slot.unsynced = grad.to(slot.reduce_dtype, memory_format=torch.contiguous_format, copy=True)
        else:
            slot.unsynced.add_(grad)
        if slot.param.grad is None:  # something for `zero_grad` to clear
            slot.param.grad = as_gradient(slot, torch.zeros_like(slot.local)).to(slot.param.grad_dtype)


def kept_back(unit: Unit) -> int:
    return mask_of(slot.index for slot in unit.slots if slot.unsynced is not None)


def remember_grads(unit: Unit) -> None:
    for slot in unit.slots:
        if slot.unsynced is not None:
            slot.grad_seen = _fingerprint(slot)


def honour_zero_grad(unit: Unit) -> None:
    """Drop what was kept back for a `.grad` that has been cleared since `remember_grads`."""
    for slot in unit.slots:
        if slot.unsynced is not None and slot.grad_seen != _fingerprint(slot):
            grad = slot.param.grad
            if grad is None or not _torch.local_of(grad).any():
                slot.unsynced = None


def _fingerprint(slot: Slot) -> tuple[int, int]:
    grad = slot.param.grad
    return (0, 0) if grad is None else (id(grad), _torch.version(grad))
