"""Running any function on sharded tensors: gather them, call it, and write back what it has changed.

A view of a gathered tensor is returned as a *remote view*. It remembers the sharded tensor and how it was taken, so
each later use gathers again and sees current values, and a write to it reaches the shards.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.params import sharded_param
from shardwise.engine.tensor.collectives import empty_full, gather, replicated, same_on_replicas, shard, write
from shardwise.engine.tensor.kinds import Kind, kind_of, writes_first
from shardwise.errors import ShardingError

REMOTE = "_shardwise_remote_view"  # the attribute that holds a `RemoteView`


class RemoteView(NamedTuple):
    base: DTensor
    take: Callable[[Tensor], Tensor]  # from the base's full tensor


def is_remote(tensor: Tensor) -> bool:
    return hasattr(tensor, REMOTE)


def full_values(tensor: DTensor, what: str, may_alias: bool = False) -> Tensor:
    view = _as_view(tensor)
    return view.take(gather(view.base, what, may_alias))


def on_full(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = [leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    views = {id(tensor): _as_view(tensor) for tensor in tensors if isinstance(tensor, DTensor)}
    bases = {id(view.base): view.base for view in views.values()}
    fulls = {key: gather(base, name, may_alias=kind_of(name) is Kind.VIEW) for key, base in bases.items()}

    def call(fulls: dict[int, Tensor]) -> tuple[Any, dict[int, Tensor]]:
        given = {key: view.take(fulls[id(view.base)]) for key, view in views.items()}
        plain_args, plain_kwargs = _torch.tree_map_only(DTensor, lambda tensor: given[id(tensor)], (args, kwargs))
        return func(*plain_args, **plain_kwargs), given

    before = {key: (_torch.version(full), _geometry(full), full.grad_fn) for key, full in fulls.items()}
    result, given = call(fulls)
    target: Any = args[0] if args and writes_first(name) else None
    if id(target) in fulls and _geometry(fulls[id(target)]) != before[id(target)][1] and _is_scratch(target):
        return become(target, replicated(fulls[id(target)], target))
    if any(_geometry(full) != before[key][1] for key, full in fulls.items()) or any(
        given[id(tensor)].shape != tensor.shape for tensor in tensors if id(tensor) in given
    ):
        raise ShardingError(
            f"{name} would change the shape or the memory of a sharded tensor in place. Use the form that returns a "
            "new tensor, or assign that to the parameter's .data."
        )
    first = views.get(id(target))  # not every kernel bumps versions
    for key, base in bases.items():
        if _torch.version(fulls[key]) != before[key][0] or (first and first.base is base):
            _write_back(base, fulls[key], before[key][2])
    originals = {id(given.get(id(tensor), tensor)): tensor for tensor in tensors}
    # With this rank's own data among the operands, the result is this rank's own too.
    is_shared = all(isinstance(t, DTensor) or not (t.ndim or t.requires_grad) for t in tensors)
    outputs = [leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, Tensor)]

    def take(index: int, key: int, others: dict[int, Tensor], full: Tensor) -> Tensor:
        return [leaf for leaf in _torch.tree_leaves(call(others | {key: full})[0]) if isinstance(leaf, Tensor)][index]

    def present(output: Tensor) -> Tensor:
        if id(output) in originals:
            return originals[id(output)]
        for key, base in bases.items():
            if _torch.has_storage(output) and output.untyped_storage() is fulls[key].untyped_storage():
                index = next(i for i, one in enumerate(outputs) if one is output)
                others = {other: full for other, full in fulls.items() if other != key}
                again = functools.partial(take, index, key, others)
                view = RemoteView(base if output.grad_fn else cast(DTensor, base.detach()), again)
                setattr(tensor := replicated(output, base), REMOTE, view)
                return tensor
        return replicated(output, next(iter(bases.values()))) if is_shared and _torch.has_storage(output) else output

    if isinstance(result, numpy.ndarray):
        result.flags.writeable = False  # it shows a copy
    return _torch.tree_map_only(Tensor, present, result) if outputs else result


def fill(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Every rank draws all the numbers that one device would, and keeps its own part."""
    model = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    operands = sum(isinstance(value, DTensor) for value in (*args, *kwargs.values()))
    if not isinstance(model, DTensor) or operands > 1 or is_remote(model):
        return NotImplemented
    if writes_first(name) and torch.is_grad_enabled() and model.requires_grad and func.__module__ != "torch.nn.init":
        return NotImplemented
    args, kwargs = _torch.tree_map_only(DTensor, empty_full, (args, kwargs))
    full = func(*args, **kwargs)
    if full.shape != model.shape:
        return replicated(full, model)
    values = full.detach() if name.startswith("new") else same_on_replicas(full.detach(), model, name)
    if not writes_first(name):
        return shard(values, model).to(full.device).requires_grad_(full.requires_grad)
    write(model, values)
    return model


def _as_view(tensor: DTensor) -> RemoteView:
    return getattr(tensor, REMOTE, None) or RemoteView(tensor, lambda full: full)


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.data_ptr()


def _is_scratch(tensor: DTensor) -> bool:
    """Whether nothing else depends on its shape or its memory, as in the middle of `nn.init.orthogonal_`."""
    return not (tensor.requires_grad or sharded_param(tensor)) and _torch.is_sole_owner(_torch.local_of(tensor))


def become(tensor: DTensor, value: DTensor) -> DTensor:
    """What `tensor.data = value` does to a plain tensor."""
    cast(Any, Tensor.data).__set__(tensor, value)
    _torch.take_local(tensor, value)
    vars(tensor).pop(REMOTE, None)
    torch.autograd.graph.increment_version(tensor)
    return tensor


def _write_back(base: DTensor, full: Tensor, history: object) -> None:
    if full.grad_fn is history:
        write(base, full)
    else:
        base.copy_(shard(full, base))  # autograd has recorded the write, and refuses it for a leaf
