"""What `parameters()` yields during a pass. Code often lists parameters only to read a dtype or a device."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise import _torch
from shardwise.engine.params import ShardedParam
from shardwise.engine.runtime.nodes import GatherContext, track
from shardwise.engine.runtime.runtime import runtime
from shardwise.engine.runtime.unshard import launch_reduce, pinned, read, tracked_weights

_OF_THE_PARAMETER = frozenset({"grad", "requires_grad", "requires_grad_"})
_METADATA = frozenset(
    {"dtype", "device", "shape", "ndim", "layout", "size", "dim", "numel", "nelement", "element_size", "itemsize"}
    | {"nbytes", "is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested"}
    | {"get_device", "grad_fn", "__len__", "__hash__"}
)


class LazyWeight(Tensor):
    """An unsharded weight that is not gathered until its values are used."""

    param: ShardedParam

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in _OF_THE_PARAMETER:
            return func(args[0].param.tensor, *args[1:], **(kwargs or {}))
        if name in _METADATA:
            with _torch.subclasses_as_plain():
                return func(*args, **(kwargs or {}))
        args, kwargs = _torch.tree_map_only(LazyWeight, lambda lazy: read(lazy.param), (args, kwargs or {}))
        if name == "data":  # the descriptor in `func` is Tensor's, which would bypass UnshardedWeight's
            return setattr(args[0], name, args[1]) if func.__name__ == "__set__" else args[0].data
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _torch.tree_map_only(LazyWeight, lambda lazy: read(lazy.param).detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


def lazy_weight(param: ShardedParam) -> Tensor:
    """A tied parameter gives one object throughout a pass, as the original does."""
    unit, bit = param.unit, 1 << param.index
    if unsharded := pinned(param.group):
        return tracked_weights(unsharded, bit)[param.index]
    known = runtime.current.lazy_weights if runtime.current else {}
    if param not in known:
        with _torch.outside_user_modes():
            lazy = _torch.hollow(LazyWeight, param.tensor.shape, param.compute_dtype, unit.mesh.device)
            vars(lazy).update(param.attributes, param=param)
            # A custom autograd function takes it as it is, so it needs its own way back to the shard.
            context = GatherContext(unit, bit, unit.versions(), launch_reduce)
            known[param] = track(context, lambda: [lazy], None)[0][0] if param.tensor.requires_grad else lazy
    return known[param]
