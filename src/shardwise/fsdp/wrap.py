"""Policies that choose which modules `FullyShardedDataParallel` wraps. torch's own are accepted too.

A policy that is a function is asked twice about a module: with `recurse=True`, whether to look inside it, and then
with `recurse=False`, whether to wrap it. `nonwrapped_numel` counts its parameters. The second time, it leaves out
those of the inner modules that were chosen.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

__all__ = [
    "CustomPolicy",
    "ModuleWrapPolicy",
    "always_wrap_policy",
    "enable_wrap",
    "lambda_auto_wrap_policy",
    "size_based_auto_wrap_policy",
    "transformer_auto_wrap_policy",
    "wrap",
]

Choice = dict[nn.Module, dict[str, Any]]  # the modules to wrap, each with the arguments that differ from the root's

_enabled: ContextVar[tuple[Any, dict[str, Any]] | None] = ContextVar("enable_wrap", default=None)


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    """Wrap every module."""
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, nonwrapped_numel: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    """Wrap the modules for which `lambda_fn` is true. Bind that with `functools.partial`."""
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, nonwrapped_numel: int, transformer_layer_cls: Iterable[type[nn.Module]]
) -> bool:
    """Wrap the instances of the classes in `transformer_layer_cls`. Bind that with `functools.partial`."""
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    nonwrapped_numel: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Iterable[type[nn.Module]] | None = None,
    exclude_wrap_modules: Iterable[type[nn.Module]] | None = None,
) -> bool:
    """Wrap each module that has at least `min_num_params` elements left once those inside it are wrapped.

    It does not look into `force_leaf_modules` (by default this function's `FORCE_LEAF_MODULES`), and looks into but
    does not wrap `exclude_wrap_modules` (by default its `EXCLUDE_WRAP_MODULES`).
    """
    given, name = (
        (force_leaf_modules, "FORCE_LEAF_MODULES") if recurse else (exclude_wrap_modules, "EXCLUDE_WRAP_MODULES")
    )
    barred = getattr(size_based_auto_wrap_policy, name) if given is None else given
    return nonwrapped_numel >= min_num_params and not isinstance(module, tuple(barred))


vars(size_based_auto_wrap_policy).update(
    FORCE_LEAF_MODULES={nn.MultiheadAttention}, EXCLUDE_WRAP_MODULES={nn.ModuleList, nn.ModuleDict}
)


class CustomPolicy:
    """Ask `lambda_fn` about each module: False leaves it, True wraps it, a dict wraps it with those arguments changed.

    CustomPolicy(lambda m: {"sharding_strategy": NO_SHARD} if m is model.head else isinstance(m, Block))
    """

    def __init__(self, lambda_fn: Callable[[nn.Module], bool | dict[str, Any]]) -> None:
        self._lambda_fn = lambda_fn

    def __call__(self, module: nn.Module, recurse: bool, *args: Any, **kwargs: Any) -> bool:
        """Act as a policy function, which is how torch's `apply_activation_checkpointing` calls a policy."""
        return recurse or bool(self._lambda_fn(module))

    def _run_policy(
        self, root_module: nn.Module, ignored_modules: set[nn.Module], root_kwargs: dict[str, Any]
    ) -> Choice:
        answers = {module: self._lambda_fn(module) for module in root_module.modules() if module not in ignored_modules}
        for module, answer in answers.items():
            if not isinstance(answer, bool | dict):
                raise ValueError(
                    f"The policy answered {answer!r} for a {type(module).__name__}. Return a bool or a dict."
                )
        return {
            m: root_kwargs | (answer if isinstance(answer, dict) else {}) for m, answer in answers.items() if answer
        }


class ModuleWrapPolicy(CustomPolicy):
    """Wrap every instance of these classes."""

    def __init__(self, module_classes: Iterable[type[nn.Module]]) -> None:
        self._module_classes = set(module_classes)
        super().__init__(self._matches)

    def _matches(self, module: nn.Module) -> bool:
        return isinstance(module, tuple(self._module_classes))

    def __repr__(self) -> str:
        return f"ModuleWrapPolicy({{{', '.join(sorted(kind.__name__ for kind in self._module_classes))}}})"


@contextlib.contextmanager
def enable_wrap(*, wrapper_cls: Any, **wrapper_kwargs: Any) -> Iterator[None]:
    """Inside this block, `wrap(module)` gives `wrapper_cls(module, **wrapper_kwargs)`."""
    token = _enabled.set((wrapper_cls, wrapper_kwargs))
    try:
        yield
    finally:
        _enabled.reset(token)


def wrap(module: nn.Module, **wrap_overrides: Any) -> nn.Module:
    """Wrap `module` as the enclosing `enable_wrap` says, with these arguments changed. Outside one, return it."""
    if (enabled := _enabled.get()) is None:
        return module
    wrapper_cls, arguments = enabled
    wrapped: nn.Module = wrapper_cls(module, **arguments | wrap_overrides)
    return wrapped


def choose(policy: Any, root: nn.Module, ignored_modules: set[nn.Module], ignored: set[Tensor]) -> Choice:
    """The modules below `root` that a policy of any kind, ours or torch's, wraps."""
    if hasattr(policy, "_run_policy"):
        answers: Choice = policy._run_policy(root, ignored_modules, {})
        return {module: changes for module, changes in answers.items() if module is not root}
    if not callable(policy):
        raise TypeError(f"auto_wrap_policy is {policy!r}. Pass a policy, such as ModuleWrapPolicy({{Block}}).")
    chosen: Choice = {}

    def taken_from(module: nn.Module) -> int:
        numel = sum(param.numel() for param in module.parameters() if param not in ignored)
        if module in ignored_modules or not policy(module=module, recurse=True, nonwrapped_numel=numel):
            return 0
        taken = sum(taken_from(child) for child in module.children())
        if module is root or not policy(module=module, recurse=False, nonwrapped_numel=numel - taken):
            return taken
        chosen[module] = {}
        return numel

    taken_from(root)
    return chosen
