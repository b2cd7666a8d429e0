"""A sharded model's tensors as lazy ones, whose reading is collective and gives the values to rank 0.

Every rank reads the same boxes in the same order. The others get zeros, so that they can follow the same recipes.
"""

import functools
import math
import warnings
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardwise.checkpoint import tensorfile
from shardwise.checkpoint.grid import grid_of
from shardwise.checkpoint.lazy import Lazy, reader
from shardwise.checkpoint.state import listing, plain_key
from shardwise.engine import Box, Coordinator, held
from shardwise.errors import CheckpointError


def gathering(state: dict[str, Any], coordinator: Coordinator | None) -> dict[str, torch.Tensor]:
    tensors = {plain_key(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}
    if others := [key for key in state if plain_key(key) not in tensors]:
        warnings.warn(f"Safetensors hold only tensors, so the export lacks {listing(others, ', ', 5)}.", stacklevel=3)
    if empty := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise CheckpointError(f"These have no value yet. Initialise or load them first:\n  {listing(empty)}")
    message = torch.empty(tensorfile.SLAB_BYTES, dtype=torch.uint8, device=coordinator.device) if coordinator else None
    lazy = {}
    for tensor in tensors.values():  # tied ones stay one object
        read = reader(tensor)
        if isinstance(tensor, DTensor) and coordinator and message is not None:
            read = functools.partial(_gather, coordinator, message, tensor)
        lazy[id(tensor)] = Lazy.of(tensor.shape, tensor.dtype, read)
    return {key: lazy[id(tensor)] for key, tensor in tensors.items()}


def _gather(coordinator: Coordinator, message: torch.Tensor, tensor: DTensor, box: Box, out: torch.Tensor) -> None:
    if coordinator.rank:
        out.zero_()
    is_first_copy = coordinator.ranks[0] in tensor.device_mesh.mesh  # a mesh without rank 0 holds just another copy
    grid, mine = grid_of(tensor, coordinator.ranks), held(tensor)
    for slab in tensorfile.slabs(box, tensor.dtype.itemsize):
        sizes, used, arriving = [0] * coordinator.size, 0, []
        for piece, holder in sorted(grid.touching(slab) if is_first_copy else (), key=lambda found: found[1]):
            part = piece.overlap(slab)
            if part is None or coordinator.rank not in (0, holder):
                continue
            if holder == 0:
                part.inside(box).of(out).copy_(part.inside(piece).of(mine[piece]))
                continue
            nbytes = math.prod(part.shape) * tensor.dtype.itemsize
            slot = message[used : used + nbytes].view(tensor.dtype).view(part.shape)
            used += nbytes
            if coordinator.rank == 0:
                sizes[holder] += nbytes
                arriving.append((part, slot))
            else:
                sizes[0] += nbytes
                slot.copy_(part.inside(piece).of(mine[piece]))
        if coordinator.size > 1:  # all-to-all is the one collective that takes uneven sizes on every backend
            nothing, none = message.new_empty(0), [0] * coordinator.size
            sides = (
                (message[:used], nothing, sizes, none)
                if coordinator.rank == 0
                else (nothing, message[:used], none, sizes)
            )
            with coordinator.rank_group.watchdog.waiting("export a model"):
                coordinator.rank_group.all_to_all(*sides).wait()
        for part, slot in arriving:
            part.inside(box).of(out).copy_(slot)
