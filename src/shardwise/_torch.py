"""Every private or version-dependent name of torch that shardwise uses. Each has a test."""

from __future__ import annotations

import contextlib
import hashlib
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.amp.grad_scaler import OptState
from torch.distributed import distributed_c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec as DTensorSpec
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _python_dispatch, _pytree

F = TypeVar("F", bound=Callable[..., Any])

BatchNorm: type[nn.Module] = _BatchNorm
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
tree_map_only: Callable[..., Any] = _pytree.tree_map_only

# ---- tensors

subclasses_as_plain: Callable[[], contextlib.AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass
chunk_cat: Callable[..., Tensor] = torch._chunk_cat
copy_each: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = cast(Any, torch._foreach_copy_)


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor uses this tensor's memory."""
    storage = tensor.untyped_storage()
    return bool(cast(Any, torch._C)._storage_Use_Count(storage._cdata) == 2)  # the tensor, and `storage`


def hollow(cls: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An instance of a tensor subclass with metadata and no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


# ---- DTensor


def dtensor_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size, dtype: torch.dtype
) -> DTensorSpec:
    stride = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(shape, stride, dtype))


def spec_of(tensor: Tensor) -> DTensorSpec:
    return cast(DTensor, tensor)._spec


def local_of(tensor: Tensor) -> Tensor:
    """A DTensor's own local tensor, outside autograd and at no cost."""
    return cast(DTensor, tensor)._local_tensor


def take_local(tensor: DTensor, source: DTensor) -> None:
    tensor._local_tensor, tensor._spec = source._local_tensor.detach(), source._spec


def make_dtensor(local: Tensor, spec: DTensorSpec) -> DTensor:
    """Unlike `DTensor.from_local`, this leaves `local` on its device, and takes under 2 microseconds."""
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


# ---- autograd

push_saved_hooks: Callable[[Any, Any], None] = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks: Callable[[], None] = torch._C._autograd._pop_saved_tensors_default_hooks
saved_hooks_allowed: Callable[[], bool] = cast(Any, torch._C._autograd)._saved_tensors_hooks_is_enabled


def top_saved_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def computing_gradients() -> bool:
    """In backward, but not in a parameter's own hook or a final callback, which expect to see shards."""
    node = torch._C._current_autograd_node()
    return node is not None and type(node).__name__ != "AccumulateGrad"


def backward_has_targets() -> bool:
    """Whether the running backward is `autograd.grad` or `backward(inputs=...)`."""
    return not torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward has succeeded. If it fails, the callback is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def priority(node: Any) -> int:
    """Of the nodes that are ready, autograd runs the one with the highest number."""
    return int(node._sequence_nr())


def set_priority(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


_INNOCUOUS = contextlib.nullcontext()


def outside_user_modes() -> contextlib.AbstractContextManager[None]:
    """Hide the engine's own operations from inference mode, `torch.func` and the user's dispatch modes."""
    if (
        torch.is_inference_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return _leave_user_modes()
    return _INNOCUOUS


@contextlib.contextmanager
def _leave_user_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch._C._are_functorch_transforms_active():
            stack.enter_context(temporarily_clear_interpreter_stack())
        # Selective checkpointing replays operations by their count. Fake tensors' mode has to stay.
        while (mode := _python_dispatch._get_current_dispatch_mode()) and not mode.is_infra_mode():
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        yield


def profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


# ---- torch.compile


def _skip_frames(function: F, callees: Any) -> F:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: F) -> F:
    """Dynamo starts no graph in this function or below it. Unlike `torch.compiler.disable`, calls cost nothing."""
    return _skip_frames(function, eval_frame._FrameAction.SKIP)


def never_compiled_itself(function: F) -> F:
    """Dynamo starts no graph in this function, but may inline it, and compiles what it calls."""
    return _skip_frames(function, eval_frame._FrameAction.DEFAULT)


def untraced(function: F, *, recursive: bool = True) -> F:
    """`torch.compiler.disable`, without importing dynamo before the first call."""
    return cast(F, _disable_dynamo(function, recursive))


# ---- modules


def forget_cached_weights(module: nn.RNNBase) -> None:
    """Make an RNN read its weights anew in its next forward, and let go of those that it has."""
    shards = [dict.get(module._parameters, name) for name in module._flat_weights_names]
    module._flat_weights = cast(Any, shards)
    module._flat_weight_refs = [cast(Any, weakref.ref(torch.empty(0))) for _ in shards]


def gradient_hooks(param: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of the hooks that run before, and after, a gradient is accumulated."""
    return param._backward_hooks or {}, param._post_accumulate_grad_hooks or {}


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


# ---- process groups

all_gather_single: Callable[..., Any] = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single: Callable[..., Any] = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@contextlib.contextmanager
def coalesced(group: dist.ProcessGroup) -> Iterator[None]:
    """Launch the collectives in the block, all of one kind, as one."""
    try:
        with distributed_c10d._coalescing_manager(group):
            yield
    finally:  # after an error, torch would go on collecting the group's collectives and never launch them
        distributed_c10d._world.pg_coalesce_state.pop(group, None)


def private_group(ranks: Sequence[int], backend: str, timeout: timedelta) -> dist.ProcessGroup:
    """A new process group that only its own ranks need to ask for. It connects at its first use if the backend can.

    `new_group(use_local_synchronization=True)` can hang for two reasons. It names the group after a count of groups
    that need not be the same on all its ranks. And if the default group is bound to a device, NCCL splits that one,
    which is a collective call of the whole job.
    """
    c10d, world = cast(Any, distributed_c10d), cast(Any, dist.group.WORLD)
    stem = f"shardwise-{hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:16]}-"
    name = stem + str(sum(taken.startswith(stem) for taken in c10d._world.pg_names.values()))
    arguments = len(ranks), ranks.index(world.rank()), list(ranks), dist.Backend(backend), c10d._get_default_store()
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(*arguments, name, timeout=timeout, group_desc="shardwise")
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return cast(dist.ProcessGroup, group)


def backend_for(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """The name of the backend that serves this device type in the group."""
    if dist.get_backend(group) == "fake":
        return "fake"
    served = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return served.get(device.type)


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            return cast(timedelta, cast(Any, group._get_backend(device)).options._timeout)
    return dist.constants.default_pg_timeout


def has_hung_up(group: dist.ProcessGroup, rank: int) -> bool:
    """Whether Gloo has seen this rank's connection close. Other backends cannot tell."""
    if backend_for(group, torch.device("cpu")) != "gloo":
        return False
    try:
        group.recv([torch.empty(1, device="cpu")], rank, 2**30 - 1)  # a tag that nobody sends
    except RuntimeError:
        return True
    return False


def abort_group(group: dist.ProcessGroup, backend: str) -> None:
    """Make every operation that is waiting in the group fail. Any thread may call this."""
    if backend != "gloo":
        group.abort()
        return
    # Gloo's abort does nothing, but a receive that times out closes all the group's connections.
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, 2**30).wait(timedelta(milliseconds=1))


# ---- gradients


def norm_of_each(tensors: list[Tensor], order: float, dtype: torch.dtype) -> list[Tensor]:
    """Each tensor's vector norm, summed in `dtype`, in one kernel where the device has one."""
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def multiply_each_(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply each tensor by a 0-dim tensor on the same device, in one kernel where the device has one."""
    torch._foreach_mul_(tensors, factor)


def unscale_and_check_(tensors: list[Tensor], factor: Tensor) -> Tensor:
    """Multiply tensors of one device and dtype by `factor`. The 0-dim result is 1 if any was not finite, else 0."""
    found = torch.zeros_like(factor)
    try:
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, factor)
    except NotImplementedError:  # not every device has this kernel for every dtype
        found += torch.stack([tensor.isfinite().all() for tensor in tensors]).all().logical_not()
        multiply_each_(tensors, factor)
    return found


class OpenGradScaler(torch.amp.GradScaler):
    """torch's scaler, with its unscaling handed to a subclass. It also serves a rank that has scaled no loss."""

    def _scale_device(self, params: list[Tensor]) -> torch.device:
        """Where a rank that has scaled no loss keeps the scale."""
        raise NotImplementedError

    def _unscale_and_agree(self, optimizer: torch.optim.Optimizer, inverse: Tensor, scaled_here: bool) -> Tensor:
        """Multiply the gradients by `inverse`. The result, on `inverse`'s device, is 1 after an overflow, else 0."""
        raise NotImplementedError

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divide the gradients by the scale, and learn whether any rank's overflowed."""
        if not self._enabled:
            return
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is not OptState.READY:
            raise RuntimeError("unscale_() has already been called, or step() has, since the last update().")
        scaled_here = self._scale is not None
        if not scaled_here:
            self._lazy_init_scale_growth_tracker(self._scale_device(optimizer.param_groups[0]["params"]))
        assert self._scale is not None
        found = self._unscale_and_agree(optimizer, self._scale.double().reciprocal().float(), scaled_here)
        record.update(stage=OptState.UNSCALED, found_inf_per_device={found.device: found})

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients if that is still to do, and step unless any rank's overflowed."""
        if self._enabled and "closure" not in kwargs:  # torch refuses a closure
            record = self._per_optimizer_states[id(optimizer)]
            if record["stage"] is OptState.READY:
                self.unscale_(optimizer)
            (found,) = record["found_inf_per_device"].values()
            devices = {param.device for group in optimizer.param_groups for param in group["params"]}
            # A fused optimizer would copy the flag to the host without waiting for it.
            if record["stage"] is OptState.UNSCALED and devices != {found.device}:
                record["stage"] = OptState.STEPPED
                return None if found.item() else optimizer.step(*args, **kwargs)
        return super().step(optimizer, *args, **kwargs)


# ---- state dicts

CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"  # the child of torch's activation-checkpointing wrapper


def sharded_tensor_chunks(tensor: Tensor) -> dict[tuple[int, ...], Tensor] | None:
    """The local chunks, by offset, of a ShardedTensor, as FSDP1's checkpoint helpers give. Otherwise None."""
    if type(tensor).__name__ != "ShardedTensor":
        return None
    return {tuple(shard.metadata.shard_offsets): shard.tensor for shard in cast(Any, tensor).local_shards()}


def state_dict_metadata(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The modules' versions, by module name, that a state dict carries beside its entries."""
    return getattr(state_dict, "_metadata", {})


def inside_checkpoint_helpers() -> bool:
    """Whether `get_state_dict` or one of its kin is calling. They tell only torch's own FSDP what they want."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict" for frame in frames)


def merged_mesh(mesh: DeviceMesh, groups: Sequence[tuple[str, ...]]) -> DeviceMesh:
    """A mesh with one axis for each group of `mesh`'s named axes."""
    axes = [mesh[names] if len(names) == 1 else mesh[names]._flatten("_".join(names)) for names in groups]
    return axes[0] if len(axes) == 1 else DeviceMesh._concatenate(axes)


# ---- tensors that stand for others


def hollow_view(cls: type[Tensor], geometry: Tensor, device: torch.device) -> Tensor:
    """Like `hollow`, with the strides and the offset of `geometry` too."""
    return Tensor._make_wrapper_subclass(
        cls, geometry.shape, geometry.stride(), geometry.storage_offset(), dtype=geometry.dtype, device=device
    )


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call of an ATen operator changes in place."""
    return [
        leaf
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
        for leaf in tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name))
        if isinstance(leaf, Tensor)
    ]


def become(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the memory and device of `other`. It keeps its identity, its attributes and its hooks."""
    torch.utils.swap_tensors(tensor, other)
    vars(tensor).update(vars(other))
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)  # which tells autograd of them again


# ---- tensor parallelism


def strided_rows(earlier_cuts: int) -> Placement:
    """`Shard(0)` of each of the pieces into which later dimensions of the mesh have cut the rows."""
    return _StridedShard(0, split_factor=earlier_cuts)


def can_join(outer: DeviceMesh, inner: DeviceMesh) -> bool:
    """Whether the two are different named dimensions of one mesh."""
    if not (outer.mesh_dim_names and inner.mesh_dim_names) or {*outer.mesh_dim_names} & {*inner.mesh_dim_names}:
        return False
    shared = set(outer.mesh.flatten().tolist()) & set(inner.mesh.flatten().tolist())
    return len(shared) == 1 and outer._flatten_rank_map == inner._flatten_rank_map


def joined_mesh(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    """The mesh with the dimensions of both. It makes no process group."""
    return DeviceMesh._concatenate([outer, inner])


def arrived(tensor: Tensor) -> Tensor:
    """The plain result of one of DTensor's collectives, which may still be in flight."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


# ---- tensors without memory

cast_operator = torch.ops.aten._to_copy.default
item_operator = torch.ops.aten._local_scalar_dense.default
grouped_product = torch.ops.aten._grouped_mm.default


def hollow_strided(cls: type[Tensor], shape: Sequence[int], strides: Sequence[int], offset: int, dtype: Any) -> Tensor:
    """An instance of a tensor subclass that says it is on the CPU, and has no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=torch.device("cpu"))


def restride_hollow(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> None:
    """Change such a tensor's metadata in place, without its subclass hearing of it."""
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(shape, strides, offset)
