"""torch's second FSDP interface: `fully_shard`, which works in place, and the methods that it adds to a module."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, Literal, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardwise.engine.casts import Cast
from shardwise.engine.entries import intercept
from shardwise.engine.gathered import lend
from shardwise.engine.passes import passes
from shardwise.engine.settings import Precision, Settings
from shardwise.engine.sites import site_of
from shardwise.engine.startup import open_gate
from shardwise.engine.survey import successor
from shardwise.errors import ShardingError
from shardwise.fsdp.api import CPUOffloadPolicy, DataParallelMeshDims, MixedPrecisionPolicy, OffloadPolicy, ours
from shardwise.fsdp.bridge import Transport, own_modules, shard_unit, site_at
from shardwise.fsdp.spanning import Spanning


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008 (torch's signature; it is frozen)
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: DataParallelMeshDims | None = None,
    divergent: bool = False,
    transport: Transport = "auto",
) -> Any:
    """Shard, in place and as one unit, the parameters of `module` that earlier calls have left. Returns `module`.

        for block in model.blocks:
            fully_shard(block)
        fully_shard(model)

    Every rank gets rank 0's weights. The module becomes an `FSDPModule` as well as what it was.

    Args:
        module: A module, or a list of them. Each one of a list is gathered by itself.
        mesh: The ranks to shard over; by default all. With two dimensions, the first replicates.
        reshard_after_forward: False, or 1, keeps whole weights until backward. Any other value frees them, except
            those that backward starts with, such as the root's.
        shard_placement_fn: Parameters are always sharded by rows over `mesh`. Another dimension gives the same
            result, and a warning. Another mesh is refused.
        mp_policy: The dtypes for mixed precision.
        offload_policy: `CPUOffloadPolicy()` keeps shards and gradients on the host.
        ignored_params: Parameters that this call leaves as they are.
        dp_mesh_dims: The axes of `mesh` to shard and replicate over. Parameters may then be DTensors on all of it.
        divergent: Not in torch. Let ranks run different units; see `shardwise.shard`. It also holds for those inside.
        transport: Not in torch. See `shardwise.shard`.
    """
    modules = list(module) if isinstance(module, list) else [module]
    if not modules or not all(isinstance(one, nn.Module) for one in modules):
        raise TypeError(f"fully_shard takes a module or a list of modules, not {module!r}.")
    policy = ours(mp_policy, MixedPrecisionPolicy, "mp_policy")
    offload = ours(offload_policy, OffloadPolicy, "offload_policy")
    split, spanning = True, None
    if dp_mesh_dims is not None:
        dims = ours(dp_mesh_dims, DataParallelMeshDims, "dp_mesh_dims")
        spanning = Spanning(mesh, dims)
        mesh, split = spanning.data_parallel, bool(dims.shard_names)
    gate = open_gate(modules[0], mesh, None, isinstance(offload, CPUOffloadPolicy))
    settings = Settings(
        keep_weights=_keeps(reshard_after_forward, gate.size if mesh is None else mesh.size(-1)) or not split,
        precision=Precision(
            compute=policy.param_dtype,
            reduce=policy.reduce_dtype or policy.param_dtype,
            output=policy.output_dtype,
            inputs=policy.cast_forward_inputs,
            exempt=(),
        ),
        offload=isinstance(offload, CPUOffloadPolicy),
        pin_memory=getattr(offload, "pin_memory", True),
        divergent=divergent,
    )
    ignored = set(ignored_params or ())
    for one in modules:
        if shard_placement_fn is not None:
            _check_placements(one, shard_placement_fn, mesh, ignored)
    for one in sorted(modules, key=lambda m: sum(1 for _ in m.modules())):  # one may hold another
        prepare = functools.partial(_prepare, one, spanning, ignored)
        shard_unit(gate, one, settings, mesh=mesh, transport=transport, ignored=ignored, split=split, prepare=prepare)
        if spanning:
            spanning.widen()
        one.__class__ = _with_methods(cast(Any, type(one)))
    return module


def _prepare(module: nn.Module, spanning: Spanning | None, ignored: set[nn.Parameter]) -> None:
    for site in filter(None, map(site_of, module.modules())):
        site.ignored.clear()  # `ignored_params` holds for one call: the next takes what it does not ignore itself
    if spanning:
        spanning.narrow(module, ignored)


def _keeps(reshard_after_forward: object, shards: int) -> bool:
    if reshard_after_forward is None or isinstance(reshard_after_forward, bool):
        return reshard_after_forward is False
    if not isinstance(reshard_after_forward, int) or reshard_after_forward < 1 or shards % reshard_after_forward:
        raise ValueError(f"reshard_after_forward is {reshard_after_forward!r}. Give a bool, or a factor of {shards}.")
    return reshard_after_forward == 1


def _check_placements(
    module: nn.Module, choose: Callable[[nn.Parameter], Any], mesh: DeviceMesh | None, ignored: set[nn.Parameter]
) -> None:
    for name, param in module.named_parameters():
        if param in ignored or successor(param):
            continue
        answer = choose(param)
        if hasattr(answer, "mesh_info"):
            if answer.mesh_info.mesh != mesh:
                raise ShardingError(
                    f"shard_placement_fn puts {name} on another mesh, and a unit has one. Call fully_shard first on "
                    "the module that holds it, with that mesh."
                )
            answer = answer.placement
        if answer is not None and not isinstance(answer, Shard):
            raise ValueError(f"shard_placement_fn gave {answer!r} for {name}. Return a Shard or None.")
        if answer is not None and answer.dim not in (0, -param.ndim):
            warnings.warn(
                f"shardwise shards by rows where shard_placement_fn asks for {answer!r}. Training gives the same "
                "result, and checkpoints load either way.",
                stacklevel=3,
            )


@functools.cache
def _with_methods(cls: type[nn.Module]) -> type[nn.Module]:
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.__class__ = cls  # `type(module)(...)`, as in slicing a Sequential, makes a module that is not sharded
        cls.__init__(self, *args, **kwargs)

    members = {"__init__": functools.wraps(cls.__init__)(__init__), "__module__": cls.__module__}
    return type(f"FSDP{cls.__name__}", (FSDPModule, cls), members)


class UnshardHandle:
    """What `unshard(async_op=True)` returns."""

    _pending: Callable[[], object] | None = None

    def wait(self) -> None:
        """Make the module's parameters whole now. A forward does not need this."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending()


class FSDPModule:
    """The methods of a module that `fully_shard` has sharded. Call them on every rank alike."""

    def _settings(self, recurse: bool = False) -> list[Settings]:
        module = cast(nn.Module, self)
        return [site_at(m).settings for m in (module.modules() if recurse else [module]) if isinstance(m, FSDPModule)]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        passes.recall()  # `to` and its kin must find the shards
        passes.let_go()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Give the module whole weights, to read, in the compute dtype. Sharded modules inside it stay as they are.

        They last until `reshard`, or the next forward, backward, optimizer step or state dict. After
        `set_reshard_after_forward(False)` they outlast forwards under `no_grad`, which then need no gather.
        """
        module = cast(nn.Module, self)
        handle = UnshardHandle()
        handle._pending = lambda: lend(module, own_modules(module, lambda m: isinstance(m, FSDPModule)))
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Undo `unshard`."""
        passes.recall([self])

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """With False, backwards keep whole gradients on each rank. The next one with True reduces their sum."""
        for settings in self._settings(recurse):
            settings.sync = settings.sync_replicas = bool(requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """With False, backwards on a 2-D mesh reduce within each replica. The next one with True averages those."""
        for settings in self._settings(recurse):
            settings.sync_replicas = bool(requires_all_reduce)

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """With False, keep whole weights from backward for the next forward. An optimizer step drops them."""
        for settings in self._settings(recurse):
            settings.stay_whole = not reshard_after_backward

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """With False, keep whole weights from forward to backward."""
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward is {reshard_after_forward!r}. Give a bool.")
        for settings in self._settings(recurse):
            settings.keep_weights = not reshard_after_forward

    def set_modules_to_forward_prefetch(self, modules: list[FSDPModule]) -> None:
        """Gather this many units ahead. Which ones come next is learned from earlier forwards."""
        _check_sharded(modules)
        self._settings()[0].forward_prefetch = max(1, len(modules))

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide the sum of this unit's gradients by `factor`, and not by the number of ranks."""
        if not float(factor) > 0:
            raise ValueError(f"The gradient divide factor is {factor!r}. Give a number above 0.")
        self._settings()[0].divide_by = float(factor)

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """The earlier name of `set_gradient_divide_factor`."""
        self.set_gradient_divide_factor(factor)

    def set_reduce_scatter_unused_params(self, reduce_scatter_unused_params: bool, *, recurse: bool = True) -> None:
        """With True, a parameter that no rank used gets zeros and not None. Ranks may always use different ones."""
        for settings in self._settings(recurse):
            settings.zero_unused = bool(reduce_scatter_unused_params)

    def set_all_reduce_hook(self, hook: Callable[[Tensor], None], *, stream: Any | None = None) -> None:
        """Call `hook` on this rank's reduced gradients, one flat tensor a dtype, to change them in place.

        It runs on the reduce's own side stream, whatever `stream` is.
        """
        self._settings()[0].after_reduce = hook

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Sum gradients with `comm(output_tensor, input_tensor, group, op)`. The engine allocates the tensors."""
        site = site_at(cast(nn.Module, self))
        group, settings, ranks = site.grid.mesh.get_group(site.grid.mesh.ndim - 1), site.settings, site.grid.team.size

        def reducer(whole: Tensor, shard: Tensor) -> None:
            share = whole / (settings.divide_by or ranks)
            work = comm(output_tensor=shard, input_tensor=share, group=group, op=torch.distributed.ReduceOp.SUM)
            if work is not None:
                work.wait()

        if site.grid.split:  # otherwise there is no reduce-scatter
            settings.reducer = reducer

    # ---- what the engine always does, or never needs

    def reset_iter_state(self) -> None:
        """Nothing to do: after an error in forward or backward, the next pass simply works."""

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Nothing to do: every backward ends with its gradients in place, and any order of passes works."""

    def set_modules_to_backward_prefetch(self, modules: list[FSDPModule]) -> None:
        """Nothing to do: the unit that backward needs next is learned from earlier backwards, and prefetched."""
        _check_sharded(modules)

    def set_post_optim_event(self, event: torch.Event) -> None:
        """Nothing to do: gathers always wait for the current stream."""

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Nothing to do: the engine picks an operation that the backend has, and the mean is the same."""

    def set_reduce_scatter_max_input_buffers(self, max_input_buffers: int, *, recurse: bool = True) -> None:
        """Nothing to do: large gradients are reduced from where they lie, with no input buffer."""
        if type(max_input_buffers) is not int:
            raise TypeError(f"max_input_buffers is {max_input_buffers!r}. Give an int.")
        if max_input_buffers < 1:
            raise ValueError(f"max_input_buffers is {max_input_buffers}. Give 1 or more.")

    def set_separate_reduce_scatter_group(self, enable: bool = True, *, recurse: bool = True) -> None:
        """Nothing to do: the engine keeps process groups of its own, and the result is the same."""

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Nothing to do: backward gathers a unit only if it needs a weight of it."""

    # ---- knobs of torch's own use of NCCL

    def set_custom_all_gather(self, comm: Any) -> None:
        """Refused: the transport lays out and makes its own gathers."""
        _refuse("set_custom_all_gather", "To use other collectives, register them as a process group backend.")

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Refused with True: weights are gathered into place, with no staging buffers to allocate."""
        if enable:
            _refuse("set_allocate_memory_from_process_group_for_comm", _REGISTER_INSTEAD)

    def set_symm_mem_for_comm(self, backend: Literal["NCCL"] = "NCCL") -> None:
        """Refused: weights are gathered into place, with no staging buffers to allocate."""
        _refuse("set_symm_mem_for_comm", _REGISTER_INSTEAD)


_REGISTER_INSTEAD = (
    "Remove the call, which changes no result. To register torch's memory with NCCL instead, set "
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK=1."
)


def _refuse(method: str, alternative: str) -> NoReturn:
    raise ShardingError(f"{method} tunes buffers and calls that shardwise's transports do not have. {alternative}")


def _check_sharded(modules: Iterable[object]) -> None:
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ValueError(f"Expected FSDPModules, but got a {type(module).__name__}. Call fully_shard on it first.")


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Treat a method of a sharded module as a forward. On any other module, do nothing.

    `generate`, and public methods that are given a tensor, see whole weights without this. It adds the others, and
    the casts of mixed precision.
    """
    if not isinstance(module, FSDPModule):
        return
    if not callable(getattr(module, method_name, None)):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r} to register.")
    if method_name != "forward":
        site = site_at(module)
        intercept(module, site, [method_name])
        site.own_methods[method_name] = MethodType(_with_casts(method_name, site.own_methods.get(method_name)), module)


def _with_casts(name: str, own: Callable[..., Any] | None) -> Callable[..., Any]:
    def method(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        precision = site_at(module).settings.precision
        inputs = Cast(precision.compute) if precision.compute and precision.inputs else None
        if inputs:
            args, kwargs = inputs((args, kwargs))
        try:
            output = own(*args, **kwargs) if own else getattr(type(module), name)(module, *args, **kwargs)
        finally:
            if inputs:
                inputs.undo()
        return Cast(precision.output)(output) if precision.output else output

    return method


def share_comm_ctx(modules: list[FSDPModule]) -> None:
    """Nothing to do: models that are sharded over the same mesh always share their streams."""
    _check_sharded(modules)
