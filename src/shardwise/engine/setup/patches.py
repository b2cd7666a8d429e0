"""All that the engine changes in torch's classes and global hooks. Each change acts on shardwise's tensors alone."""

import functools

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise import _torch
from shardwise.engine.module import optimizer_hooks, shard_writes
from shardwise.engine.params import elementwise
from shardwise.engine.runtime.runtime import runtime


def patch_torch(device: torch.device) -> None:
    """Called when a model is sharded, so importing shardwise changes nothing."""
    _patch_once()
    if device.type != "cpu":  # autograd's device thread may drop a failed backward after the program has gone on
        _torch.on_backward_error(runtime.notice_backward)


@functools.cache
def _patch_once() -> None:
    register_optimizer_step_pre_hook(optimizer_hooks.before_step)
    register_optimizer_step_post_hook(optimizer_hooks.after_step)
    DTensor.data = property(shard_writes.PLAIN_DATA.__get__, shard_writes.assign_data)  # type: ignore[assignment]
    DTensor.__setitem__ = shard_writes.set_item  # type: ignore[method-assign,assignment]
    for name in shard_writes.VIEWS:
        setattr(DTensor, name, shard_writes.marking_copies(getattr(torch.Tensor, name)))
    for operator in _torch.fused_optimizer_operators():
        _torch.dtensor_handlers().setdefault(operator, elementwise.run_fused)
    for operator in _torch.foreach_operators():
        _torch.dtensor_handlers().setdefault(operator, elementwise.run_foreach)
