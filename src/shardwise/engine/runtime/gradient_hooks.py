"""The user's gradient hooks on parameters, which must run when they would on one device."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from shardwise import _torch


def move_hooks(old: Tensor, new: Tensor) -> None:
    before, after = _torch.gradient_hooks(old)
    for hook in before.values():
        new.register_hook(hook)
    for hook in after.values():
        new.register_post_accumulate_grad_hook(hook)


def skip_hooks_without_gradient(param: Tensor) -> None:
    """Autograd reaches all of a unit's parameters, and would run the hooks of an unused one with None."""
    before, after = _torch.gradient_hooks(param)
    if not before and not after:
        return
    arrival = next((hook for hook in before.values() if isinstance(hook, _Arrival)), None)
    if arrival is None:
        cast(Any, Tensor).register_hook(param, arrival := _Arrival())  # unwrapped, so that it can be found again
    for table in (before, after):
        for key, hook in table.items():
            if not isinstance(hook, _Arrival | _IfArrived):
                table[key] = _IfArrived(hook, arrival if table is after else None)


class _Arrival:
    happened = False

    def __call__(self, grad: Tensor | None) -> None:
        self.happened = grad is not None


class _IfArrived:
    def __init__(self, hook: Callable[[Tensor], object], arrival: _Arrival | None) -> None:
        self._hook, self._arrival = hook, arrival

    def __call__(self, tensor: Tensor | None) -> object:
        if tensor is None or (self._arrival and not self._arrival.happened):
            return None
        return self._hook(tensor)
