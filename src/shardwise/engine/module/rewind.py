"""Lets a block be recomputed from the state in which it first ran, and leave no trace of the second run.

A forward may change its buffers (batch norm, spectral norm), its attributes, and its arguments (a cache of keys and
values). Doing that twice would give other activations, and so other gradients.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from shardwise import _torch

DEPTH = 6  # of containers and objects within the arguments
SMALL = 64 << 10  # bytes up to which a buffer is taken to change: batch norm's do, and keep their version

_ABSENT = object()

Holder = dict[Any, Any] | list[Any]


class Rewind:
    """Make it before the forward, call `note_changes` after it, and recompute inside `with`."""

    @_torch.never_compiled
    def __init__(self, block: nn.Module, arguments: Iterable[object]) -> None:
        modules = list(block.modules())
        self._tables: list[dict[str, Any]] = [module._buffers for module in modules if module._buffers]
        buffers = {buffer for table in self._tables for buffer in table.values() if type(buffer) is Tensor}
        self._copies = {b: (b.clone(), _torch.version(b)) for b in buffers if not (b.requires_grad or b.is_inference())}
        holders = [*map(vars, modules), *self._tables, *_holders(arguments)]
        self._before: list[tuple[Any, Any]] = [(holder, holder.copy()) for holder in holders]
        self._present: list[list[tuple[Any, Any]]] = []
        self.noted = False

    @_torch.never_compiled
    def note_changes(self) -> None:
        """Keep only what the forward has changed."""
        self._copies = {
            buffer: (copy, version)
            for buffer, (copy, version) in self._copies.items()
            if buffer.numel() * buffer.itemsize <= SMALL or _torch.version(buffer) != version
        }
        self._before = [(one, _changes(one, before)) for one, before in self._before if not _same(one, before)]
        self.noted = True

    @_torch.never_compiled
    def __enter__(self) -> None:
        with _torch.outside_user_modes():  # selective checkpointing expects the operations of the first run
            scratch = {id(buffer): copy.clone() for buffer, (copy, _) in self._copies.items()}
        undo = [(holder, _put(holder, before)) for holder, before in self._before]
        for table in self._tables:
            undo.append((table, _put(table, {key: scratch.get(id(value), value) for key, value in table.items()})))
        self._present.append(undo)

    @_torch.never_compiled
    def __exit__(self, *_: object) -> None:
        for holder, present in reversed(self._present.pop()):
            _put(holder, present)


def _holders(values: Iterable[object]) -> list[Holder]:
    """The lists and dicts in these values, those of objects' attributes included."""
    found: dict[int, Holder] = {}
    for _ in range(DEPTH):
        inner: list[object] = []
        for value in values:
            if not _may_hold(type(value)):  # type: ignore[arg-type]
                continue
            held = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
            if id(held) not in found:
                inner += held.values() if isinstance(held, dict) else held
                if type(held) is dict or type(held) is list:
                    found[id(held)] = held
        values = inner
    return list(found.values())


@functools.cache
def _may_hold(cls: type) -> bool:
    is_code = any("__call__" in vars(base) for base in cls.__mro__)
    has_contents = bool(cls.__dictoffset__) or issubclass(cls, dict | list | tuple)
    return has_contents and not is_code and not issubclass(cls, Tensor)


def _same(now: Any, before: Any) -> bool:
    pair = (now.values(), before.values()) if isinstance(now, dict) else (now, before)
    return len(now) == len(before) and all(map(operator.is_, *pair))


def _changes(now: Any, before: Any) -> Holder:
    if isinstance(now, list):
        return [_without_graph(value) for value in before]
    old = {key: before.get(key, _ABSENT) for key in {**now, **before}}
    return {key: _without_graph(value) for key, value in old.items() if value is not now.get(key, _ABSENT)}


def _without_graph(value: Any) -> Any:
    """Otherwise a module that stores its last output would chain each step's graph to the one before."""
    if type(value) is tuple:
        return tuple(map(_without_graph, value))
    return value.detach().requires_grad_() if isinstance(value, Tensor) and value.grad_fn is not None else value


def _put(holder: Any, contents: Any) -> Holder:
    """Returns the contents that undo it."""
    if isinstance(holder, list):
        present, holder[:] = holder.copy(), contents
        return present
    replaced = {key: holder.get(key, _ABSENT) for key in contents}
    for key, value in contents.items():
        if value is _ABSENT:
            holder.pop(key, None)
        else:
            holder[key] = value
    return replaced
