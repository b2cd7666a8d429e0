"""Finding this rank's device, its process group and its mesh."""

from __future__ import annotations

import atexit
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.rendezvous import rendezvous

from shardwise import _torch, device
from shardwise.engine.gate import Gate
from shardwise.engine.grid import Grid
from shardwise.engine.registry import close_gates, gate_of_mesh, gate_of_ranks
from shardwise.errors import ShardingError
from shardwise.transport.links import host_identity
from shardwise.transport.roll_call import roll_call
from shardwise.transport.team import is_crashing

_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # from srun and mpirun


def open_gate(model: nn.Module, mesh: DeviceMesh | None, where: torch.device | str | int | None, offload: bool) -> Gate:
    """The gate of the mesh, or else of all ranks. Starts the process group if there is none."""
    if mesh is not None:
        if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
            raise ValueError("mesh must be a DeviceMesh with one dimension (shard) or two (replicate, shard).")
        if mesh.get_coordinate() is None:
            raise ShardingError(f"Rank {dist.get_rank()} is not in the mesh. Only its ranks may shard with it.")
        if where is not None and torch.device(where).type != mesh.device_type:
            raise ValueError(f"device={where!r} does not fit a mesh of {mesh.device_type} devices. Pass one of them.")
        if where is not None:
            gate_of_ranks(tuple(sorted(mesh.mesh.flatten().tolist())), torch.device(where))
        return gate_of_mesh(mesh)
    chosen = device.claim(torch.device(where) if where is not None else natural_device(model))
    if not dist.is_initialized():
        _start_process_group(chosen, offload)
    return gate_of_ranks(tuple(range(dist.get_world_size())), chosen)


def natural_device(model: nn.Module) -> torch.device:
    for param in model.parameters():
        if param.device.type not in ("cpu", "meta"):
            # A bare `.cuda()` puts every rank's model on device 0, so that index is no choice of the user's.
            return param.device if param.device.index else torch.device(param.device.type)
    kind = device.accelerator_type()
    if kind is None:
        return device.CPU
    world = dist.group.WORLD
    on_cpu = world is not None and _torch.backend_for(world, torch.device(kind)) in (None, "gloo")
    return device.CPU if on_cpu else torch.device(kind)


def _start_process_group(where: torch.device, offload: bool) -> None:
    backend = dist.Backend.default_device_backend_map.get(where.type, "gloo")
    bound = None if backend == "gloo" else where  # or NCCL guesses the device
    if offload and backend != "gloo":  # stock clipping then communicates on the host
        backend = f"cpu:gloo,{where.type}:{backend}"
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        store, rank, size = next(rendezvous("env://"))
        store = roll_call(store, rank, range(size), store.timeout.total_seconds())
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=bound)
    elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ShardingError("WORLD_SIZE is set but RANK is not. Start the ranks with torchrun.")
    elif "WORLD_SIZE" not in os.environ and (name := next(filter(_counts_several, _TASK_COUNTS), None)):
        raise ShardingError(
            f"{name} says that this process is one of several, but RANK is not set, so each would train alone. Start "
            "the ranks with torchrun, or set WORLD_SIZE=1 if they are meant to."
        )
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=bound)  # type: ignore[attr-defined]
    atexit.register(_stop_process_group, dist.group.WORLD)


def _counts_several(name: str) -> bool:
    count = os.environ.get(name, "")
    return count.isdecimal() and int(count) > 1


def _stop_process_group(world: object) -> None:
    close_gates()
    if dist.group.WORLD is world:  # under NCCL, destroying waits for the other ranks, which may be waiting for this one
        (_torch.abort_world if is_crashing() else dist.destroy_process_group)()


def grid_for(gate: Gate, mesh: DeviceMesh | None, *, hybrid: bool, split: bool, share_memory: bool) -> Grid:
    """A collective call. Models that are sharded alike share one grid, and so its streams and its memory."""
    key = (mesh, hybrid and mesh is None, split, share_memory)
    if key not in gate.grids:
        if mesh is None:
            mesh = _by_host(gate) if hybrid else init_device_mesh(gate.device.type, (gate.size,))
        gate.grids[key] = Grid(gate.team, mesh, split=split, share_memory=share_memory)
    return gate.grids[key]


def _by_host(gate: Gate) -> DeviceMesh:
    hosts = gate.share(host_identity())
    each = hosts.count(hosts[0])
    if hosts != [host for host in dict.fromkeys(hosts) for _ in range(each)]:
        raise ShardingError(
            "strategy='hybrid' shards within each host, and needs the same number of ranks on each, numbered host by "
            "host. Pass a mesh of the shape (replicas, shards)."
        )
    return init_device_mesh(gate.device.type, (gate.size // each, each), mesh_dim_names=("replicate", "shard"))
