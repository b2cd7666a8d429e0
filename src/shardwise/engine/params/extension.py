"""The extension seam: which plain tensors travel for a parameter, and how its weight is rebuilt from them.

The engine moves only plain tensors. A kind of weight that is more than one, such as a tensor-parallel DTensor,
subclasses `Extension`, and `setup/install.py` picks that subclass for it in `_extension_for`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.engine.layout.layout import Layout
from shardwise.engine.params.weights import AutocastWeight, UnshardedWeight


class Payload(NamedTuple):
    """One plain tensor to all-gather."""

    shard: Tensor
    layout: Layout
    dtype: torch.dtype  # to send it in


class Extension:
    """The base extension is for plain weights, whose shard is their one payload."""

    def shape_to_shard(self, param: Tensor) -> torch.Size:
        """The shape that the layout splits."""
        return param.shape

    def pre_all_gather(self, shard: Tensor, layout: Layout, dtype: torch.dtype) -> tuple[Sequence[Payload], Any]:
        """The payloads of a weight that is wanted in `dtype`, and metadata for `post_all_gather`."""
        return (Payload(shard, layout, dtype),), None

    def post_all_gather(self, gathered: Sequence[Tensor], metadata: Any) -> Tensor:
        """The unsharded weight, from the unsharded payloads."""
        return gathered[0]

    def payloads_in(self, weight: Tensor) -> Sequence[Tensor]:
        """The inverse of `post_all_gather`. Backward uses it to find a tensor that autograd did not keep."""
        return (weight,)

    def guard(self, weight: Tensor, autocast: bool, writable: bool) -> None:
        """Give a weight the class that notices writes to it and, under autocast, its casts."""
        if type(weight) is Tensor and not writable:  # a fake tensor must stay one
            weight.__class__ = AutocastWeight if autocast else UnshardedWeight

    def plain_gradient(self, grad: Tensor) -> Tensor:
        """The dense tensor to reduce-scatter, from the gradient that autograd gives the unsharded weight."""
        return grad if grad.layout is torch.strided else grad.to_dense()


PLAIN = Extension()
