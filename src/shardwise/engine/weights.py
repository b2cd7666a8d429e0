"""The tensors that stand for a parameter while the model runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.unit import Origin, Slot
from shardwise.errors import ShardingError


def refuse_write(name: str) -> NoReturn:
    raise ShardingError(
        f"{name} was changed while it was gathered, and the change would be lost with the gathered copy. Change it "
        "between passes: on its shards under torch.no_grad(), or inside `with shardwise.gathered(module, write=True):`."
    )


def origin_of(tensor: Tensor) -> Origin | None:
    """The weight whose memory this tensor is a view of, if any."""
    return getattr(tensor.untyped_storage(), "shardwise_origin", None)


class Whole(nn.Parameter):
    """A gathered weight. It computes as a plain tensor, but a write through `.data` cannot go unnoticed."""

    derived = False  # a view or a detached alias, whose flags are its own

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        origin = origin_of(self)
        slot = origin and origin.slot()
        refuse_write(slot.name if slot else "A weight")

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            if value == self.requires_grad:
                return
            if not self.derived and (origin := origin_of(self)) and (slot := origin.slot()):
                raise ShardingError(
                    f"{slot.name} was frozen or unfrozen while its unit was running, which would not reach the "
                    "parameter. Call requires_grad_ between passes, or use detach() in the forward."
                )
        super().__setattr__(name, value)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        # Registering a parametrization sets a weight to itself, which PEFT does in every forward of LoRA on experts.
        return self if len(args) == 1 and args[0] is self else super().set_(*args, **kwargs)


class FrozenUnderAutocast(Whole):
    """Marks the low-precision copies that autocast makes of it, so that they need not be kept for backward.

    A copy of a trainable weight is known by its `grad_fn`. A frozen one's has none.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with _torch.subclasses_as_plain():
            if torch.compiler.is_compiling() or func.__name__ == "__get__":
                return func(*args, **(kwargs or {}))
            with MarkCopies():
                result = func(*args, **(kwargs or {}))
            if type(result) is Tensor and result.layout is torch.strided and origin_of(result):
                result.__class__ = cls  # a view, such as its transpose
                vars(result)["derived"] = True
            return result


class MarkCopies(_torch.TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.aten._to_copy.default:
            return result
        source, copy = (_torch.local_of(one) if isinstance(one, DTensor) else one for one in (args[0], result))
        if (origin := origin_of(source)) and (slot := origin.slot()):
            same_order = source.numel() == slot.rows.numel and source.stride() == copy.stride()
            if same_order and source.device == copy.device and source.dtype is origin.dtype is slot.compute_dtype:
                slot.mark(copy)
        return result


class Listed(Tensor):
    """A parameter as `parameters()` yields it during a pass: whole, but not gathered until its values are used."""

    slot: Slot
    resolve: Callable[[Slot], Tensor]

    @classmethod
    def of(cls, slot: Slot, resolve: Callable[[Slot], Tensor]) -> Listed:
        listed = _torch.hollow(cls, slot.param.shape, slot.compute_dtype, slot.unit.grid.device)
        assert isinstance(listed, Listed)
        vars(listed).update(slot.attributes, slot=slot, resolve=resolve)
        return listed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in _OF_THE_PARAMETER:
            return func(args[0].slot.param, *args[1:], **(kwargs or {}))
        if name in _METADATA:
            with _torch.subclasses_as_plain():
                return func(*args, **(kwargs or {}))
        args, kwargs = _torch.tree_map_only(Listed, lambda one: one.resolve(one.slot), (args, kwargs or {}))
        if name == "data":  # the descriptor in `func` is Tensor's, which would bypass Whole's
            return setattr(args[0], name, args[1]) if func.__name__ == "__set__" else args[0].data
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _torch.tree_map_only(Listed, lambda one: one.resolve(one.slot).detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


_OF_THE_PARAMETER = frozenset({"grad", "requires_grad", "requires_grad_"})
_METADATA = frozenset(
    {"dtype", "device", "shape", "ndim", "layout", "size", "dim", "numel", "nelement", "element_size", "itemsize"}
    | {"nbytes", "is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested"}
    | {"get_device", "grad_fn", "__len__", "__hash__"}
)
