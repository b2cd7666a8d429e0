"""Models that tensor parallelism has already split over another dimension of the mesh.

The engine shards this rank's *piece* of such a parameter as if it were the parameter, and talks only to the ranks
that hold the same piece. What changes is the DTensor around it: at rest it lies on both meshes, and during a pass on
the tensor-parallel one alone, as the model expects.
"""

from __future__ import annotations

import math
import zlib
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardwise import _torch
from shardwise.engine.gate import Gate
from shardwise.engine.grid import Grid
from shardwise.engine.pieces import box, local
from shardwise.engine.registry import gate_of_mesh
from shardwise.engine.unit import slot_of
from shardwise.engine.weights import MarkCopies, origin_of
from shardwise.errors import RankError, ShardingError


class Piece:
    """How tensor parallelism has split one parameter."""

    compiled = False  # whether any has been traced. Equal blocks share a graph, so it holds for all.

    def __init__(self, param: DTensor, reduced_axes: tuple[int, ...] = ()) -> None:
        self.reduced_axes = reduced_axes  # where the parameter's mesh takes in the axes that the engine reduces over
        self.mesh, self.placements = param.device_mesh, param.placements
        self.whole_shape, self.shape = param.shape, _torch.local_of(param).shape
        self._specs: dict[torch.dtype, _torch.DTensorSpec] = {}

    def wrap(self, value: Tensor) -> DTensor:
        """The gathered piece, as the DTensor that the parameter was before sharding."""
        if value.dtype not in self._specs:
            self._specs[value.dtype] = _torch.dtensor_spec(self.mesh, self.placements, self.whole_shape, value.dtype)
        return _torch.make_dtensor(value, self._specs[value.dtype])

    def gradient(self, grad: Tensor) -> Tensor:
        """This piece's part of a gradient. A replicated weight's arrives as partial sums, one on each rank."""
        assert isinstance(grad, DTensor)
        pairs = enumerate(zip(grad.placements, self.placements, strict=True))
        wanted = tuple(now if axis in self.reduced_axes and now.is_partial() else own for axis, (now, own) in pairs)
        if grad.placements != wanted:
            grad = grad.redistribute(placements=wanted)
        return _torch.arrived(_torch.local_of(grad))

    def weight_class(self, autocast: bool) -> type[DTensor]:
        return DTensor if self.compiled else _WholePieceUnderAutocast if autocast else _WholePiece


class _WholePiece(DTensor):
    """A gathered weight. As for a plain one, a write through `.data` cannot go unnoticed."""

    __slots__ = ()
    _is_param = True  # which makes it an instance of `nn.Parameter`

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)

    def __tensor_flatten__(self) -> Any:
        """The compiler is tracing this weight, and its graphs will accept no subclass of DTensor."""
        Piece.compiled = True
        self.__class__ = DTensor  # type: ignore[assignment]
        return self.__tensor_flatten__()


class _WholePieceUnderAutocast(_WholePiece):
    """Marks the low-precision copies that autocast makes of it, so that they need not be kept for backward."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.subclasses_as_plain():
            if torch.compiler.is_compiling() or func.__name__ == "__get__":
                return func(*args, **(kwargs or {}))
            with MarkCopies():
                result = func(*args, **(kwargs or {}))
            if type(result) is DTensor and type(inner := _torch.local_of(result)) is Tensor and origin_of(inner):
                result.__class__ = cls  # a view, such as its transpose
            return result


def spec_at_rest(param: Tensor, grid: Grid, across: DeviceMesh | None) -> _torch.DTensorSpec:
    """`across` is the model's tensor-parallel mesh, over which its plain parameters are replicated.

    Saying so puts all parameters on one mesh, which torch's clipping and fused optimizers need.
    """
    ours = grid.placements(param.shape)
    theirs: tuple[Placement, ...]
    if isinstance(param, DTensor):
        across, theirs = param.device_mesh, param.placements
    elif across is not None:
        theirs = (Replicate(),) * across.ndim
    else:
        return _torch.dtensor_spec(grid.mesh, ours, param.shape, param.dtype)
    cuts = math.prod(size for size, placement in zip(across.shape, theirs, strict=True) if placement.is_shard(0))
    if cuts > 1 and ours[-1].is_shard():  # the rows were cut first by the later dimension of the mesh
        ours = (*ours[:-1], _torch.strided_rows(cuts))
    return _torch.dtensor_spec(_torch.joined_mesh(grid.mesh, across), ours + theirs, param.shape, param.dtype)


def prepare(gate: Gate, grid: Grid, params: dict[str, Tensor], model: torch.nn.Module) -> DeviceMesh | None:
    """Check the parameters to be sharded, and give the model's tensor-parallel mesh, if it has one.

    It is then a collective call of the ranks of both meshes.
    """
    split = {name: param for name, param in params.items() if isinstance(param, DTensor)}
    for name, param in split.items():
        _check_mesh(name, param.device_mesh, grid.mesh)
    earlier = [slot for param in model.parameters() if (slot := slot_of(param))]
    pieces = [slot.piece for slot in earlier if slot.piece and slot.unit.grid.mesh == grid.mesh]
    meshes = [piece.mesh for piece in pieces if not piece.reduced_axes]
    meshes += [param.device_mesh for param in split.values()]
    if not meshes:
        return None
    across = max(meshes, key=DeviceMesh.size)
    # Made now, when all ranks are sure to come, so that it can later tell which of them did not.
    everyone = gate_of_mesh(_torch.joined_mesh(grid.mesh, across))
    with everyone.together("shard a tensor-parallel model"):
        for name, param in split.items():
            _check_piece(name, param)
        plain = {name: param for name, param in params.items() if name not in split}
        _check_replicas(everyone, plain if gate.rank == 0 and gate.team.backend != "fake" else None)
    return across


def _check_mesh(name: str, theirs: DeviceMesh, mesh: DeviceMesh) -> None:
    if not _torch.can_join(mesh, theirs):
        raise ShardingError(
            f"{name} is a DTensor on {theirs}, and cannot also be sharded over {mesh}. For tensor parallelism, "
            "make one mesh with named dimensions, split the model over mesh['tp'], and pass mesh=mesh['dp']. "
            "Otherwise leave the parameter out with ignore=."
        )


def _check_piece(name: str, param: DTensor) -> None:
    if not all(type(placement) in (Shard, Replicate) for placement in param.placements):
        raise ShardingError(f"{name} is placed as {param.placements}. Redistribute it to Shard and Replicate only.")
    shape = tuple(span.stop - span.start for span in box(param))
    if local(param).shape != shape:
        raise ShardingError(
            f"{name}, of shape {list(param.shape)} and placed as {param.placements}, should have a piece of shape "
            f"{list(shape)} here, and has {list(local(param).shape)}. Split it as torch.chunk does."
        )
    last = box(param, [size - 1 for size in param.device_mesh.shape])
    if param.numel() and any(span.stop <= span.start for span in last[1:]):
        raise ShardingError(
            f"{name}, of shape {list(param.shape)}, is too narrow to give each tensor-parallel rank a column. "
            "Do not split it."
        )


def _check_replicas(everyone: Gate, plain: dict[str, Tensor] | None) -> None:
    """Values come from the first data-parallel rank, of which each piece has its own. Those must agree on the rest."""
    sums = None if plain is None else {name: _checksum(param) for name, param in plain.items()}
    told = [(rank, theirs) for rank, theirs in zip(everyone.ranks, everyone.share(sums), strict=True) if theirs]
    for rank, theirs in told[1:]:
        first, ours = told[0]
        if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
            raise RankError(
                f"{name} is not split by tensor parallelism, but differs between its ranks {first} and {rank}. Build "
                "the model under one seed on all ranks, or on the meta device. If you split it by hand, make it a "
                "DTensor."
            )


def _checksum(param: Tensor) -> int:
    if param.is_meta or not param.numel():
        return 0
    data = param.detach().resolve_conj().cpu().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(cast(Any, data.numpy()))
