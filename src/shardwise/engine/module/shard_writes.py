"""Two kinds of write that torch loses in silence on a DTensor. DTensors on other meshes are left to torch.

`param.data = value` leaves the local tensor as it was, so here it is made to take effect. And where a view cuts across
the ranks, as in `weight.data[0].zero_()`, torch gives a view of a gathered copy, so here the write is refused.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.params import sharded_param
from shardwise.engine.runtime.runtime import runtime
from shardwise.errors import ShardingError

PLAIN_DATA: Any = Tensor.data
VIEWS = ("__getitem__", "narrow", "select", "chunk", "split", "unbind", "diagonal")
_WRITES = frozenset(f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow"))


def assign_data(tensor: DTensor, value: Tensor) -> None:
    param = sharded_param(tensor)
    ours = param or _on_our_mesh(tensor)
    alike = isinstance(value, DTensor) and (value.shape, value.placements) == (tensor.shape, tensor.placements)
    if ours and not alike:
        raise ShardingError(
            f"{param.name if param else 'This tensor'} is sharded, and its .data can only be set to a tensor that is "
            "sharded alike. Set whole values inside `with shardwise.gathered(module, write=True):`."
        )
    PLAIN_DATA.__set__(tensor, value)
    if ours and isinstance(value, DTensor):
        _torch.take_local(tensor, value)


def _on_our_mesh(tensor: DTensor) -> bool:
    meshes = (mesh for coordinator in runtime.coordinators for mesh in coordinator.meshes.values())
    return any(tensor.device_mesh is mesh.device_mesh for mesh in meshes)


class _Copy(DTensor):
    """Stands where one device would have a view."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        first = args[0] if args else kwargs.get("tensor")  # as `nn.init` passes it
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        if (in_place and isinstance(first, cls)) or isinstance(kwargs.get("out"), cls):
            _refuse()
        with _torch.subclasses_as_plain():
            result = func(*args, **kwargs)
            if isinstance(first, cls) and type(result) is DTensor and _share_memory(first, result):
                result.__class__ = cls
            return result


def marking_copies(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def view(tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
        result = method(tensor, *args, **kwargs)
        if _on_our_mesh(tensor):
            for part in result if isinstance(result, tuple) else [result]:
                is_view = type(part) is DTensor and _torch.view_base(part) is not part
                if is_view and (type(tensor) is _Copy or not _share_memory(tensor, part)):
                    part.__class__ = _Copy
        return result

    return view


def set_item(tensor: DTensor, index: Any, value: Any) -> None:
    by_position = not any(isinstance(one, Tensor | list) for one in (index if isinstance(index, tuple) else [index]))
    if by_position and _on_our_mesh(tensor) and type(tensor[index]) is _Copy:
        _refuse()
    Tensor.__setitem__(tensor, index, value)


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return (
        _torch.arrived(_torch.local_of(one)).untyped_storage()
        is _torch.arrived(_torch.local_of(other)).untyped_storage()
    )


def _refuse() -> NoReturn:
    raise ShardingError(
        "These rows of a sharded tensor are a gathered copy, so writing to them would change nothing. Write to a "
        "weight inside `with shardwise.gathered(module, write=True):`, or multiply by a mask that is sharded alike."
    )
