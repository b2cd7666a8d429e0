"""Makes `param.data = value` and `param.grad.data = value` take effect.

On a DTensor, torch accepts the assignment and leaves the local tensor as it was, so a hand-written optimizer or a
swap of averaged weights would do nothing, in silence. DTensors on other meshes are left to torch.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.registry import all_gates
from shardwise.engine.unit import slot_of
from shardwise.errors import ShardingError

_PLAIN: Any = Tensor.data


@functools.cache
def honour_data_assignment() -> None:
    DTensor.data = property(_PLAIN.__get__, _assign)  # type: ignore[assignment]


def _assign(tensor: DTensor, value: Tensor) -> None:
    slot = slot_of(tensor)
    if slot is None and not on_our_mesh(tensor):
        _PLAIN.__set__(tensor, value)
        return
    if not (isinstance(value, DTensor) and (value.shape, value.placements) == (tensor.shape, tensor.placements)):
        raise ShardingError(
            f"{slot.name if slot else 'This tensor'} is sharded, and its .data can only be set to a tensor that is "
            "sharded alike. Set whole values inside `with shardwise.gathered(module, write=True):`."
        )
    _PLAIN.__set__(tensor, value)
    _torch.take_local(tensor, value)


def on_our_mesh(tensor: DTensor) -> bool:
    return any(tensor.device_mesh is grid.mesh for gate in all_gates() for grid in gate.grids.values())
