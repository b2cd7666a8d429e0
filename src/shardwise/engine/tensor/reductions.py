"""Reducing all of a sharded tensor to one number. Only each rank's partial result travels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwise import _torch
from shardwise.engine.tensor.collectives import gather, is_offloaded, replicated, shard_count, to_local
from shardwise.engine.tensor.on_full import is_remote
from shardwise.engine.tensor.subclasses import plain_values

# Each reduction as a function that also combines partial results, and what an empty shard counts as.
_COMBINING: dict[str, tuple[Callable[..., Tensor], float]] = {
    "sum": (torch.sum, 0),
    "mean": (torch.sum, 0),
    "any": (torch.any, 0),
    "all": (torch.all, 1),
    "max": (torch.amax, -math.inf),
    "amax": (torch.amax, -math.inf),
    "min": (torch.amin, math.inf),
    "amin": (torch.amin, math.inf),
}


def reduction(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Also `_foreach_norm`, with which torch clips gradients: it takes one collective for all its tensors."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    dtype, rest = options.pop("dtype", None), list(args[1:])
    if name in _COMBINING:
        combine, neutral = _COMBINING[name]
        has_ties = bool(neutral) and name != "all"
    else:
        order = rest.pop(0) if rest else options.pop("p", options.pop("ord", 2))
        order = 2 if order == "fro" else order
        if not isinstance(order, int | float) or order <= 0:
            return NotImplemented
        combine, neutral, has_ties = functools.partial(torch.linalg.vector_norm, ord=order), 0, order == math.inf
    if rest or options or not args:
        return NotImplemented
    tensors = list(args[0]) if name == "_foreach_norm" else [args[0]]
    kinds: dict[object, list[DTensor]] = {}
    for tensor in tensors:
        fits = tensor.is_floating_point() or (name in ("sum", "any", "all") and not tensor.is_complex())
        # The gradient of a maximum is shared among all its ties, which partial results do not show.
        fits = fits and not (has_ties and tensor.requires_grad and torch.is_grad_enabled())
        if fits and isinstance(tensor, DTensor) and not is_remote(tensor) and shard_count(tensor) > 1:
            kinds.setdefault((tensor.device_mesh, tensor.placements, tensor.dtype, tensor.device), []).append(tensor)
    if not kinds and name != "_foreach_norm":
        return NotImplemented
    done = {}
    for alike in kinds.values():
        partials = torch.stack([combine(_local_values(tensor, dtype, neutral)) for tensor in alike])
        for tensor, total in zip(alike, combine(_from_all_shards(partials, alike[0], name), dim=0), strict=True):
            total = total / tensor.numel() if name == "mean" else total
            done[id(tensor)] = replicated(
                total.to(dtype or (tensor if total.is_floating_point() else total).dtype), tensor
            )
    if name != "_foreach_norm":
        return done[id(tensors[0])]
    with _torch.subclasses_enabled():  # the rest take their usual paths
        return tuple(done[id(t)] if id(t) in done else combine(t, dtype=dtype) for t in tensors)


def unscale(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """DTensor shares an overflow only among the ranks that split the first gradient, which may be none."""
    grads, found, factor = args
    sharded = [grad for grad in grads if isinstance(grad, DTensor)]
    if is_offloaded(sharded[0]):  # the scaler has not waited for its copies to the host
        torch.get_device_module(sharded[0].device_mesh.device_type).synchronize()
    func(list(map(_torch.local_or_self, grads)), found, factor)
    torch.autograd.graph.increment_version(grads)
    split = [grad for grad in sharded if shard_count(grad) > 1]
    for grad in {(grad.device_mesh, grad.placements): grad for grad in split}.values():
        found.copy_(_from_all_shards(found, grad, "the check for overflow").amax(0))


def _local_values(tensor: DTensor, dtype: torch.dtype | None, neutral: float) -> Tensor:
    """In at least single precision, since the partial results are rounded before they are combined."""
    records = torch.is_grad_enabled() and tensor.requires_grad
    values = (to_local(tensor) if records else plain_values(_torch.local_of(tensor).detach())).to(dtype or tensor.dtype)
    if values.is_floating_point():
        values = values.to(torch.promote_types(values.dtype, torch.float32))
    return values if values.numel() else torch.cat([values.reshape(-1), values.new_full((1,), neutral)])


def _from_all_shards(partials: Tensor, model: DTensor, what: str) -> Tensor:
    """One row for each different shard of `model`."""
    placements = [Replicate() if place.is_replicate() else Shard(0) for place in model.placements]
    rows = DTensor.from_local(partials[None], model.device_mesh, placements)
    return gather(rows, f"{what}, from partial results,").to(partials.device)
