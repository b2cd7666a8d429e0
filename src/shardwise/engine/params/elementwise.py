"""How torch's optimizer kernels for many tensors at once, fused and foreach, meet the shards.

Fused kernels run straight on the shards. DTensor would first build a layout for each parameter's count of steps, which
takes longer than updating a small parameter. The kernels work element by element, so tensors that are cut alike need
none of that.

Foreach kernels are the optimizers' default on an accelerator. DTensor refuses a list that also holds plain tensors,
such as ignored parameters, so those get a call of their own.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.params.unit import sharded_param


def run_fused(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    plain = _as_shards(args)
    if plain is not None and DTensor not in map(type, kwargs.values()):
        return operator(*plain, **kwargs)
    return _by_dtensor(operator, args, kwargs)


def run_foreach(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    lists = [arg for arg in args if isinstance(arg, list | tuple)]
    sharded = [DTensor in map(type, position) for position in zip(*lists, strict=True)]
    if all(sharded) or DTensor in map(type, args):
        return _by_dtensor(operator, args, kwargs)

    def only(kind: bool) -> list[Any]:
        chosen = [one is kind for one in sharded]
        return [list(itertools.compress(arg, chosen)) if isinstance(arg, list | tuple) else arg for arg in args]

    plain, ours = operator(*only(False), **kwargs), _by_dtensor(operator, only(True), kwargs)
    return plain and [(ours if one else plain).pop(0) for one in sharded]  # an operation in place returns None


def _by_dtensor(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    handler = _torch.dtensor_handlers().pop(operator, None)  # there is no other way to DTensor's own dispatch
    try:
        return operator(*args, **kwargs)
    finally:
        if handler is not None:
            _torch.dtensor_handlers()[operator] = handler


def _as_shards(args: Sequence[Any]) -> list[Any] | None:
    """None unless some parameters are ours, and each other list is cut as they are or holds plain numbers."""
    if not all(isinstance(arg, list | tuple) for arg in args) or not any(map(sharded_param, args[0])):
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
