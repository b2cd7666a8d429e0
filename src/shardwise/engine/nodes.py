"""The two autograd nodes of a gather. The reduce is their derivative.

    shards -> Start -> token -> Wait -> whole weights

Backward through `Wait` launches the reduce, and backward through `Start` waits for it. All state is per call and
lives in the graph, so any order of forwards and backwards is right without a special case.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.engine.gradients import as_gradient, unless_first
from shardwise.engine.hooks import skip_hooks_without_gradient
from shardwise.engine.layout import bits
from shardwise.engine.transfers import Reduce
from shardwise.engine.unit import Slot, Unit
from shardwise.errors import ShardingError

# Launches a reduce. Gives it with the parameters whose shards go to autograd, or None if it is put off.
Launch = Callable[["Flow", dict[int, Tensor]], tuple[Reduce, int] | None]


class Flow:
    """What the two nodes of one call share. It holds no weights."""

    def __init__(self, unit: Unit, mask: int, versions: list[int], launch: Launch) -> None:
        self.unit = unit
        self.mask = mask
        self.slots = [unit.slots[index] for index in bits(mask)]
        self.versions = versions
        self.launch = launch
        self.reduces: list[tuple[Reduce, int] | None] = []  # a stack, since a reentrant backward may nest


def track(flow: Flow, make_wholes: Callable[[], Sequence[Tensor]], after: int | None) -> tuple[Sequence[Tensor], int]:
    """Join fresh whole weights to their shards in the graph. Returns them and their `Wait` node's priority.

    `after` is that priority for the unit before. Waiting only once that unit's gradients are done is what makes
    the reduce overlap them. It affects speed alone.
    """
    with torch.enable_grad():  # a forward under no_grad may switch gradients back on inside
        token = _start(flow, *(slot.param for slot in flow.slots))
        wholes = _wait(flow, token, make_wholes)
    if after:
        _torch.set_priority(token.grad_fn, after - 1)
    return wholes, _torch.priority(wholes[0].grad_fn)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flow: Flow, *params: Tensor) -> Tensor:
        ctx.flow, ctx.params = flow, params
        return _token(flow)

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        flow: Flow = ctx.flow
        reduce, mask = flow.reduces.pop() or (None, 0)
        with _torch.outside_user_modes():
            shards = reduce.result() if reduce else {}
        for index in bits(flow.mask & ~mask):
            skip_hooks_without_gradient(flow.unit.slots[index].param)
        grads = [as_gradient(slot, shards.pop(slot.index)) if mask >> slot.index & 1 else None for slot in flow.slots]
        if torch.is_grad_enabled():
            grads = [g if g is None else _final(s.name, s.param, g) for s, g in zip(flow.slots, grads, strict=True)]
        elif not _torch.backward_has_targets():
            grads = [unless_first(param, grad) for param, grad in zip(ctx.params, grads, strict=True)]
        return None, *grads


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flow: Flow, token: Tensor, make_wholes: Callable[[], Sequence[Tensor]]) -> tuple[Tensor, ...]:
        ctx.flow = flow
        ctx.set_materialize_grads(False)  # an unused parameter must stay recognisable
        return tuple(make_wholes())

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor, None]:
        flow: Flow = ctx.flow
        with _torch.outside_user_modes(), torch.no_grad():
            dense = {s.index: _plain(s, grad) for s, grad in zip(flow.slots, grads, strict=True) if grad is not None}
            flow.reduces.append(flow.launch(flow, dense))
            return None, _token(flow), None


class _Final(torch.autograd.Function):
    """Marks a sharded gradient under `create_graph`, so that differentiating it is an error and not a zero."""

    @staticmethod
    def forward(ctx: Any, name: str, param: Tensor, grad: Tensor) -> Tensor:
        ctx.parameter = name
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise ShardingError(
            f"The gradient of {ctx.parameter} is an average over ranks and cannot be differentiated again. Take it "
            "with respect to the whole weights, inside `with shardwise.gathered(model):`."
        )


_start: Callable[..., Tensor] = _Start.apply
_wait: Callable[..., Sequence[Tensor]] = _Wait.apply
_final: Callable[..., Tensor] = _Final.apply


def _token(flow: Flow) -> Tensor:
    return torch.empty(0, device=flow.unit.grid.device)  # on the device, so that its thread runs both nodes


def _plain(slot: Slot, grad: Tensor) -> Tensor:
    if slot.piece:
        grad = slot.piece.gradient(grad)
    if grad.layout is not torch.strided:
        grad = grad.to_dense()
    return grad.detach() if grad.requires_grad else grad
