"""The option classes of torch's two FSDP interfaces. torch's own objects are accepted wherever these are."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

import torch
from torch import nn

from shardwise import _torch

__all__ = [
    "BackwardPrefetch",
    "CPUOffload",
    "CPUOffloadPolicy",
    "DataParallelMeshDims",
    "FullOptimStateDictConfig",
    "FullStateDictConfig",
    "LocalOptimStateDictConfig",
    "LocalStateDictConfig",
    "MixedPrecision",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "OptimStateDictConfig",
    "OptimStateKeyType",
    "ShardedOptimStateDictConfig",
    "ShardedStateDictConfig",
    "ShardingStrategy",
    "StateDictConfig",
    "StateDictSettings",
    "StateDictType",
]

Option = TypeVar("Option")


class ShardingStrategy(Enum):
    """What is sharded, and over which ranks."""

    FULL_SHARD = auto()  # strategy="full"
    SHARD_GRAD_OP = auto()  # strategy="keep"
    NO_SHARD = auto()  # strategy="replicate"
    HYBRID_SHARD = auto()  # strategy="hybrid"
    _HYBRID_SHARD_ZERO2 = auto()  # strategy="keep" on a hybrid mesh


class BackwardPrefetch(Enum):
    """Whether the next unit's gather starts before this unit's gradients are computed, or after."""

    BACKWARD_PRE = auto()
    BACKWARD_POST = auto()


@dataclass
class MixedPrecision:
    """The dtypes of a `FullyShardedDataParallel`. Shards keep their own dtype, for the optimizer.

    Attributes:
        param_dtype: Of weights in forward and backward.
        reduce_dtype: Of gradients as they are averaged; by default `param_dtype`.
        buffer_dtype: Of floating-point buffers.
        keep_low_precision_grads: Leave gradients in the dtype that they were averaged in.
        cast_forward_inputs: Cast the inputs to `param_dtype` where this instance is inside another.
        cast_root_forward_inputs: Cast them where it is outermost.
        _module_classes_to_ignore: Under an `auto_wrap_policy`, these classes stay in full precision.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    keep_low_precision_grads: bool = False
    cast_forward_inputs: bool = False
    cast_root_forward_inputs: bool = True
    _module_classes_to_ignore: Sequence[type[nn.Module]] = (_torch.BatchNorm,)


@dataclass
class CPUOffload:
    """With `offload_params`, shards, their gradients and so the optimizer's state live on the host."""

    offload_params: bool = False


class StateDictType(Enum):
    """What `state_dict()` gives: full tensors, or DTensors. With no flat parameter, LOCAL is the same as SHARDED."""

    FULL_STATE_DICT = auto()
    LOCAL_STATE_DICT = auto()
    SHARDED_STATE_DICT = auto()


@dataclass
class StateDictConfig:
    """With `offload_to_cpu`, the state dict's tensors are on the host."""

    offload_to_cpu: bool = False


@dataclass
class FullStateDictConfig(StateDictConfig):
    """With `rank0_only`, the other ranks take part but get no entries."""

    rank0_only: bool = False


@dataclass
class LocalStateDictConfig(StateDictConfig):
    """The options of `StateDictType.LOCAL_STATE_DICT`."""


@dataclass
class ShardedStateDictConfig(StateDictConfig):
    """The options of `StateDictType.SHARDED_STATE_DICT`. Shards are DTensors whatever `_use_dtensor` says."""

    _use_dtensor: bool = False


@dataclass
class OptimStateDictConfig:
    """With `offload_to_cpu`, the optimizer state dict's tensors are on the host."""

    offload_to_cpu: bool = True


@dataclass
class FullOptimStateDictConfig(OptimStateDictConfig):
    """With `rank0_only`, only rank 0 gets the state, and only rank 0 needs it to load."""

    rank0_only: bool = False


@dataclass
class LocalOptimStateDictConfig(OptimStateDictConfig):
    """The optimizer's options for `StateDictType.LOCAL_STATE_DICT`."""

    offload_to_cpu: bool = False


@dataclass
class ShardedOptimStateDictConfig(OptimStateDictConfig):
    """The optimizer's options for `StateDictType.SHARDED_STATE_DICT`. Shards are always DTensors."""

    _use_dtensor: bool = False


@dataclass
class StateDictSettings:
    """A kind of state dict, with its options for the model and for the optimizer."""

    state_dict_type: StateDictType
    state_dict_config: StateDictConfig
    optim_state_dict_config: OptimStateDictConfig


class OptimStateKeyType(Enum):
    """Whether an optimizer state dict knows parameters by name or by position."""

    PARAM_NAME = auto()
    PARAM_ID = auto()


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes of a `fully_shard` call. Shards keep their own dtype, for the optimizer.

    Attributes:
        param_dtype: Of weights in forward and backward.
        reduce_dtype: Of gradients as they are averaged; by default as in the installed torch, which is
            `param_dtype` before 2.15 and the parameter's own dtype since.
        output_dtype: What the module's floating-point outputs are cast to.
        cast_forward_inputs: Cast its floating-point inputs to `param_dtype`.
        param_dtype_override_fn: Returns a parameter's own dtype if it is to be used and averaged in that, else None.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True
    param_dtype_override_fn: Callable[[torch.nn.Parameter], torch.dtype | None] | None = dataclasses.field(
        default=None, kw_only=True
    )


@dataclass
class OffloadPolicy:
    """No offload."""


@dataclass
class CPUOffloadPolicy(OffloadPolicy):
    """Shards, their gradients and so the optimizer's state live on the host, in pinned memory if `pin_memory`."""

    pin_memory: bool = True


@dataclass
class DataParallelMeshDims:
    """The axes of a larger mesh to shard over and to replicate over, by name. Several of a kind act as one."""

    shard: str | tuple[str, ...] | None = None
    replicate: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not self.shard_names and not self.replicate_names:
            raise ValueError("DataParallelMeshDims names no axis. At least one of shard and replicate must be set.")

    @property
    def shard_names(self) -> tuple[str, ...]:
        return _names(self.shard)

    @property
    def replicate_names(self) -> tuple[str, ...]:
        return _names(self.replicate)


def _names(axes: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def ours(value: Any, kind: type[Option], argument: str) -> Option:
    """`value` as a `kind`, or a subclass: itself, or the counterpart of torch's object of the same name."""
    if isinstance(value, kind):
        return value
    for theirs in type(value).__mro__:
        twin: Any = globals()[theirs.__name__] if theirs.__name__ in __all__ else None
        if twin is not None and issubclass(twin, kind):
            if isinstance(value, Enum):
                member: Option = twin[value.name]
                return member
            names = [field.name for field in dataclasses.fields(twin) if hasattr(value, field.name)]
            for field in dataclasses.fields(theirs) if dataclasses.is_dataclass(theirs) else ():
                if field.name not in names and getattr(value, field.name) != field.default:  # new in a later torch
                    raise ValueError(f"{argument} sets {field.name}, which shardwise does not have. Leave it out.")
            option: Option = twin(**{name: getattr(value, name) for name in names})
            return option
    raise TypeError(f"{argument} is {value!r}. Pass a {kind.__name__}, from shardwise.fsdp or from torch.")
