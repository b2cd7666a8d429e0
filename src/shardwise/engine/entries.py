"""Seeing calls into a model begin and end, without changing its class.

Each method that computes is shadowed by an attribute of the instance. Unlike hooks, that also sees
`model.forward(x)` and `model.generate(x)`, survives any exception, and is rebound by `deepcopy`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from shardwise import _torch
from shardwise.engine import saved, spans
from shardwise.engine.calls import Call
from shardwise.engine.casts import Cast, all_on_host
from shardwise.engine.passes import forward_activity, passes
from shardwise.engine.registry import gate_of_mesh
from shardwise.engine.rewind import Rewind
from shardwise.engine.sites import SITE, Filled, Outline, Parameters, Region, Site, site_of
from shardwise.engine.status import Activity
from shardwise.engine.unit import Section, slot_of
from shardwise.errors import ShardingError

ALWAYS_COMPUTE = ("generate",)
_INNER = Activity("", "")  # for calls that cannot begin a pass


def intercept(module: nn.Module, site: Site, declared: Collection[str] = ()) -> None:
    """Shadow the module's methods. Doing it again is harmless."""
    always = site.is_boundary or site.exempt_dtype is not None
    _shadow(module, site, "forward", _boundary_forward if always else _inner_forward)
    for name in _public_methods(type(module)):  # type: ignore[arg-type]
        if name not in vars(module):
            _shadow(module, site, name, _method_given_tensors)
    for name in (*ALWAYS_COMPUTE, *declared):
        if name != "forward" and (
            callable(vars(module).get(name)) or inspect.isfunction(getattr(type(module), name, None))
        ):
            _shadow(module, site, name, _computing_method)
    if inspect.isfunction(getattr(type(module), "save_pretrained", None)):
        _shadow(module, site, "save_pretrained", _whole_weights_only)
    if site.is_root or _torch.has_forward_hooks(module):  # hooks may read weights, as weight norm's does
        _shadow(module, site, "_call_impl", _call_with_hooks)
    if isinstance(module, nn.RNNBase):
        vars(module)["flatten_parameters"] = _leave_weights_apart


def leave_alone(module: nn.Module, names: Collection[str]) -> None:
    """Undo `intercept` for public methods that are given tensors but do not compute, such as a trainer's hooks."""
    site = site_of(module)
    for name in site.shadowed.intersection(names) - site.own_methods.keys() if site else ():
        if getattr(vars(module).get(name), "shardwise_entry", None) is _method_given_tensors:
            del vars(module)[name]


def _leave_weights_apart() -> None:
    """cuDNN would move an RNN's gathered weights into one buffer, which is a write."""


@functools.cache
def _public_methods(cls: type) -> list[str]:
    own = (base for base in cls.__mro__ if not base.__module__.startswith(("torch.nn.", "shardwise.fsdp")))
    names = {name for base in own for name in vars(base) if not name.startswith("_") and not hasattr(nn.Module, name)}
    return [name for name in sorted(names) if inspect.isfunction(inspect.getattr_static(cls, name))]


def _shadow(module: nn.Module, site: Site, name: str, make: Callable[[str], Callable[..., Any]]) -> None:
    existing = vars(module).get(name)
    if existing is not None and not hasattr(existing, "shardwise_entry"):
        if name in site.shadowed:  # the user has wrapped ours
            return
        site.own_methods[name] = existing
    site.shadowed.add(name)
    vars(module)[name] = MethodType(_entry(getattr(type(module), name, None), name, make), module)


@functools.cache
def _entry(original: Callable[..., Any] | None, name: str, make: Callable[[str], Callable[..., Any]]) -> Any:
    entry: Any = _torch.never_compiled_itself(make(name))
    if original is not None:  # libraries inspect the signature of `forward`
        functools.update_wrapper(entry, original, updated=())
    entry.shardwise_entry = make
    return entry


def _original(module: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    own = module._shardwise.own_methods
    if name in own:
        return own[name](*args, **kwargs)
    return getattr(type(module), name)(module, *args, **kwargs)


_torch.never_compiled_itself(_original)


def _inner_forward(name: str) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self._parameters) is not dict:
            return _run_forward(self, args, kwargs)
        if self._shardwise.own_methods:
            return _original(self, name, args, kwargs)
        return type(self).forward(self, *args, **kwargs)  # the usual case: its unit is running. Dynamo traces this.

    return forward


def _boundary_forward(name: str) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._shardwise.recompute and torch.is_grad_enabled():
            return _run_checkpointed(self, args, kwargs)
        return _run_forward(self, args, kwargs)

    return forward


def _computing_method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _run_method(self, name, True, args, kwargs)

    return method


def _call_with_hooks(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self._parameters) is dict:
            return _original(self, name, args, kwargs)
        return _run_method(self, name, True, args, kwargs)

    return method


def _method_given_tensors(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self._parameters) is dict or not _has_data((*args, *kwargs.values()), 3):
            return _original(self, name, args, kwargs)
        return _run_method(self, name, False, args, kwargs)

    return method


def _whole_weights_only(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = kwargs.get("state_dict")
        if any(isinstance(value, DTensor) for value in (self.parameters() if state is None else state.values())):
            raise ShardingError(
                f"{name} would write only this rank's rows of a sharded model. Call shardwise.export(path, model) on "
                "every rank, which writes the same folder with whole weights."
            )
        return _original(self, name, args, kwargs)

    return method


@_torch.never_compiled
def _has_data(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor):
        return not isinstance(value, nn.Parameter | DTensor)
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return depth > 0 and any(_has_data(item, depth - 1) for item in items)


_eager = functools.partial(_torch.untraced, recursive=False)


@_eager
def _run_checkpointed(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rewind = Rewind(module, (*args, *kwargs.values()))
    output = checkpoint(functools.partial(_run_again, module, rewind, kwargs), *args, use_reentrant=False)
    rewind.note_changes()
    return output


@_eager
def _run_again(module: nn.Module, rewind: Rewind, kwargs: dict[str, Any], *args: Any) -> Any:
    if not rewind.noted:
        return _run_forward(module, args, kwargs)
    with rewind:
        return _run_forward(module, args, kwargs)


@_eager
def _run_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _Forward(module) as frame:
        args, kwargs = frame.prepare(args, kwargs)
        return frame.finish(_original(module, "forward", args, kwargs))


@_eager
def _run_method(module: nn.Module, name: str, computes: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _Frame(module, name, computes) as frame:
        frame.open()
        return frame.anchor(_original(module, name, args, kwargs))


class _Frame:
    """One call into a model. Whatever `open` has done when it fails, `__exit__` undoes."""

    is_forward = False

    @_torch.never_compiled
    def __init__(self, module: nn.Module, name: str = "forward", computes: bool = True) -> None:
        self.module = module
        self.site: Site = vars(module)[SITE]
        self.name = "forward" if name == "_call_impl" else name
        self.computes = computes
        self.hooked = False

    @_torch.never_compiled
    def __enter__(self) -> Any:
        activity = _INNER
        if not passes.depth and not _torch.in_backward():
            if self.computes:
                _notice_changes(self.module, self.site)
            label = f"{self.name} of {self.site.name or type(self.module).__name__}"
            activity = forward_activity(label, self.module.training)
        self.outermost = passes.enter(activity, self.module if self.is_forward else None)
        passes.lists_whole += self.computes
        return self

    @_torch.never_compiled
    def open(self) -> None:
        site = self.site
        if site.region is None or site.region.changes != Parameters.changes:
            site.region = Region.below(self.module)
        self._region = site.region
        if self.outermost:  # the pass ends before any neighbour in a bundle can run
            passes.apart.update(unit.uid for unit in self._region.units)
        # A rank whose pass needs nothing still has to serve the others. Inside `gathered`, one may compute alone.
        if self.outermost and self.computes and not passes.blocks:
            passes.gate(gate_of_mesh(site.grid.mesh), site.settings.divergent)

    @_torch.never_compiled
    def anchor(self, output: Any) -> Any:
        """Make sure that a backward from here is seen, where it might touch no node or hook of ours."""
        settings = self.site.settings
        unhooked = settings.keep_weights or self.site.grid.gathers_in_place
        if self.outermost and (settings.divergent or unhooked) and not passes.blocks:
            gate = gate_of_mesh(self.site.grid.mesh)
            for leaf in _torch.tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(lambda _: passes.reach_backward(gate, settings.divergent))
        return output

    @_torch.never_compiled
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.hooked:
            _torch.pop_saved_hooks()
            if isinstance(error, RuntimeError) and "saved tensor hooks" in str(error):
                error.add_note("shardwise uses such hooks to free weights. Shard with strategy='keep', which does not.")
        passes.lists_whole -= self.computes
        try:
            self.release(check=error is None)
        except BaseException as refusal:
            error = refusal
            raise
        finally:
            passes.leave(self.outermost, self.is_forward, error)

    def release(self, check: bool) -> None:
        pass


class _Forward(_Frame):
    is_forward = True
    _undo: Filled | None = None
    _cast: Cast | None = None
    _calls: tuple[tuple[Call, Section], ...] = ()
    _span: Any = None

    @_torch.never_compiled
    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        site = self.site
        self.open()
        weights = {}
        for section, used in self._region.masks.items():
            call = passes.call(section)
            weights[section] = passes.tracked(call, used)
            call.pins.append(section)
            call.to_come -= section.unit is site.unit
            self._calls += ((call, section),)
        self._undo = self._region.fill(weights, lower=passes.blocks > 0)
        if not site.settings.keep_weights:
            copies = not site.grid.gathers_in_place or any(call.copied for call, _ in self._calls)
            copies = copies or torch.is_autocast_enabled(site.grid.device.type)
            self.hooked = saved.push_hooks(site.is_boundary, copies)
        if site.is_boundary and spans.watched():
            self._unit = site.unit or next(iter(self._region.units), None)
            self._span = spans.span("recompute" if _torch.in_backward() else "forward", self._unit)
            self._span.__enter__()
        precision = site.settings.precision
        dtype = None
        if precision.compute is not None:
            # An inner module converts only if it is called from outside its unit, and then in recomputation too.
            site.casts_inputs |= site.is_boundary or not _torch.in_backward()
            dtype = site.exempt_dtype or (precision.compute if precision.inputs and site.casts_inputs else None)
        moves = site.moves_inputs and passes.forwards == 1 and not _torch.in_backward()
        # Offloaded parameters name the host as their device, so callers put the batch there. One who has put any of
        # it on the device means the rest to stay, as the lengths of a packed sequence must.
        moves = moves or (site.settings.offload and all_on_host((args, kwargs)))
        if dtype is None and not moves:
            return args, kwargs
        self._cast = Cast(dtype, site.grid.device if moves else None)
        return self._cast((args, dict(kwargs)))  # type: ignore[no-any-return]

    @_torch.never_compiled
    def finish(self, output: Any) -> Any:
        site, precision = self.site, self.site.settings.precision
        dtype = precision.output if site.is_root else site.exempt_dtype and precision.compute
        if dtype is not None:
            output = Cast(dtype)(output)
        if self._span is not None:
            spans.mark_backward(self._unit, output)
        return self.anchor(output)

    def release(self, check: bool) -> None:
        if self._span is not None:
            self._span.__exit__(None, None, None)
        calls, self._calls = self._calls, ()
        for call, section in calls:
            call.pins.remove(section)
        if self._cast is not None:
            self._cast.undo()
        if self._undo is not None:
            undo, self._undo = self._undo, None
            self._region.restore(undo, check)
        for call, _ in calls:
            call.check_unwritten()


def _notice_changes(model: nn.Module, site: Site) -> None:
    """Follow what the user has done to the tree of modules since the last pass, or refuse it."""
    if site.outline is None or not site.outline.holds():
        changed = site.outline is not None
        adopt(model, site)
        Parameters.changes += changed
        site.outline = Outline(model)


def adopt(module: nn.Module, above: Site, name: str | None = None) -> None:
    name = above.name if name is None else name
    site = site_of(module)
    for key, param in dict.items(module._parameters if site is None else site.parameters):
        if isinstance(param, nn.Parameter) and not slot_of(param) and not (site and key in site.ignored):
            raise ShardingError(
                f"{f'{name}.{key}'.lstrip('.')} was added to the model after it was sharded, so nothing would average "
                "its gradients. Call shardwise.shard(model) again once it is there, and then make the optimizer."
            )
    if site is None and any(map(slot_of, module.parameters())):
        site = Site(module, name, above.grid, above.settings)
        site.parameters.bind()
        intercept(module, site)
        Parameters.changes += 1
    for key, child in module.named_children():
        adopt(child, site or above, f"{name}.{key}".lstrip("."))
