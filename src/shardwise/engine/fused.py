"""Runs torch's fused optimizer kernels straight on the shards.

DTensor would first build a layout for each parameter's count of steps, which takes longer than updating a small
parameter. The kernels work element by element, so tensors that are cut alike need none of that.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.unit import slot_of


@functools.cache
def shorten_fused_steps() -> None:
    for operator in _torch.fused_optimizer_operators():
        _torch.dtensor_handlers().setdefault(operator, _step)


def _step(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    plain = _as_shards(args)
    if plain is not None and DTensor not in map(type, kwargs.values()):
        return operator(*plain, **kwargs)
    _torch.dtensor_handlers().pop(operator, None)  # there is no other way to DTensor's own dispatch
    try:
        return operator(*args, **kwargs)
    finally:
        _torch.dtensor_handlers()[operator] = _step


def _as_shards(args: Sequence[Any]) -> list[Any] | None:
    """None unless some parameters are ours, and each other list is cut as they are or holds plain numbers."""
    if not all(isinstance(arg, list | tuple) for arg in args) or not any(map(slot_of, args[0])):
        return None
    cuts, plain = _cuts(args[0]), []
    for tensors in args:
        own = _cuts(tensors)
        if own == cuts:
            plain.append([_torch.local_of(tensor) if cut else tensor for tensor, cut in zip(tensors, own, strict=True)])
        elif any(own) or any(map(Tensor.dim, tensors)):
            return None
        else:
            plain.append(tensors)
    return plain


def _cuts(tensors: Sequence[Tensor]) -> list[object]:
    return [_torch.cut_of(tensor) if isinstance(tensor, DTensor) else None for tensor in tensors]
