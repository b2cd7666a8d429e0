"""Finding the gate of a set of ranks. The gates last as long as the default process group."""

from __future__ import annotations

import atexit
import multiprocessing.util
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise import device
from shardwise.engine.gate import Gate
from shardwise.transport.team import Team

_world: object = None
_gates: dict[tuple[tuple[int, ...], str], Gate] = {}
_by_mesh: dict[DeviceMesh, Gate] = {}


def gate_of_ranks(ranks: tuple[int, ...], where: torch.device) -> Gate:
    """The first call for these ranks is a collective call of theirs."""
    _forget_destroyed_groups()
    if (ranks, where.type) not in _gates:
        _gates[ranks, where.type] = Gate(Team(ranks, device.claim(where)))
        # A forked rank skips `atexit`, and without a goodbye the others would take it for dead.
        multiprocessing.util.Finalize(None, close_gates, exitpriority=0)
    return _gates[ranks, where.type]


def gate_of_mesh(mesh: DeviceMesh) -> Gate:
    _forget_destroyed_groups()
    if (gate := _by_mesh.get(mesh)) is None:
        gate = gate_of_ranks(tuple(sorted(mesh.mesh.flatten().tolist())), torch.device(mesh.device_type))
        _by_mesh[mesh] = gate
    return gate


def gate_for(tensors: Iterable[object]) -> Gate | None:
    """The gate of the ranks that hold these DTensors, or None if there is no DTensor among them."""
    meshes = {id(tensor.device_mesh): tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)}
    return gate_of_mesh(max(meshes.values(), key=lambda mesh: mesh.size())) if meshes else None


def all_gates() -> list[Gate]:
    """In the order in which they were made, which is the same on every rank."""
    return list(_gates.values()) if _world is dist.group.WORLD else []


def _forget_destroyed_groups() -> None:
    global _world
    if _world is not dist.group.WORLD:
        close_gates()
        _world = dist.group.WORLD


@atexit.register
def close_gates() -> None:
    for gate in _gates.values():
        gate.team.close(gate.in_round)
    _gates.clear()
    _by_mesh.clear()
