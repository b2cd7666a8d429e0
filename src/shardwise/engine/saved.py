"""Saved-tensor hooks that keep whole weights out of the graph.

In place of a weight, autograd saves which one it is, and backward gathers it again. Memory is never taken from
under a live tensor, whatever a module returns or stores.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.engine.nodes import Flow
from shardwise.engine.passes import changed_since_forward, forward_activity, passes
from shardwise.engine.unit import Slot
from shardwise.engine.weights import FrozenUnderAutocast, Whole

_STRIDED = torch.strided


class _SavedWeight(NamedTuple):
    slot: Slot
    version: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    spec: _torch.DTensorSpec | None = None  # of the DTensor around it, under tensor parallelism


def push_hooks(at_unit: bool, copies: bool) -> bool:
    """Returns whether hooks were pushed, and have to be popped. Weights that are not `copies` cost nothing to keep.

    Under checkpointing's hooks they are pushed only at units. A recomputation enters those just as the forward
    did, so checkpointing is shown the same tensors both times.
    """
    outer = _torch.top_saved_hooks()
    if outer is None:
        if not copies or not _torch.saved_hooks_allowed():  # torch.func forbids them
            return False
        _torch.push_saved_hooks(_pack, _unpack)
        return True
    if not at_unit or outer[0] is _pack or isinstance(outer[0], _Chained):
        return False
    chained = _Chained(*outer)
    _torch.push_saved_hooks(chained, chained.unpack)
    return True


@_torch.never_compiled
def _pack(tensor: Tensor) -> Any:
    # Detached, since a saved output that held its own `grad_fn` would never be freed.
    return _as_weight(tensor) or (tensor.detach(), tensor._version)


_torch.mark_as_not_the_users(_pack, None)


@_torch.never_compiled
def _unpack(saved: Any) -> Tensor:
    if type(saved) is _SavedWeight:
        return _gather_again(saved)
    tensor, version = saved
    if tensor._version != version:  # with hooks, autograd no longer checks this
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: a "
            f"{tensor.dtype} tensor of shape {list(tensor.shape)} is at version {tensor._version}, and was saved at "
            f"version {version}. torch.autograd.set_detect_anomaly(True) shows the operation that saved it."
        )
    return tensor  # type: ignore[no-any-return]


class _Chained:
    """Only the innermost hooks run, so ours pass everything but weights on to the user's."""

    def __init__(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._pack, self._unpack = pack, unpack
        _torch.mark_as_not_the_users(self, (pack, unpack))

    @_torch.never_compiled
    def __call__(self, tensor: Tensor) -> Any:
        return _as_weight(tensor) or self._pack(tensor)

    @_torch.never_compiled_itself  # this is where checkpointing recomputes
    def unpack(self, saved: Any) -> Tensor:
        return _gather_again(saved) if type(saved) is _SavedWeight else self._unpack(saved)


def _as_weight(tensor: Tensor) -> _SavedWeight | None:
    kind = type(tensor)
    if kind is FrozenUnderAutocast:
        with _torch.subclasses_as_plain():
            return _as_weight(tensor.detach())
    if (kind is not Tensor and kind is not Whole and kind is not _torch.FakeTensor) or tensor.layout is not _STRIDED:
        return _as_piece(tensor) if issubclass(kind, DTensor) else None
    origin = getattr(tensor.untyped_storage(), "shardwise_origin", None)
    if origin is not None:
        slot = origin.slot() if origin.dtype is tensor.dtype else None
        if slot and origin.dtype is not slot.compute_dtype and tensor._version:
            return None  # a copy that has since been changed
    elif tensor.element_size() == 2 and tensor.requires_grad:
        slot = _copied_weight(_torch.view_base(tensor))
    else:
        return None
    if slot is None or slot.unit.settings.keep_weights or tensor.is_conj() or tensor.is_neg():
        return None
    return _SavedWeight(slot, slot.version, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _as_piece(tensor: Tensor) -> _SavedWeight | None:
    with _torch.subclasses_as_plain():
        saved = None if _torch.version(tensor) else _as_weight(_torch.local_of(tensor))
        return saved and saved._replace(spec=_torch.spec_of(tensor))


def _copied_weight(copy: Tensor) -> Slot | None:
    """The trainable weight that `copy` is a low-precision copy of, element for element, as autocast makes them."""
    node = copy.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or _torch.version(copy):
        return None
    node, output = node.next_functions[0]
    transposed = node is not None and node.name() in ("TBackward0", "PermuteBackward0", "TransposeBackward0")
    if node is not None and transposed:
        node, output = node.next_functions[0]
    flow = getattr(node, "flow", None)
    if not isinstance(flow, Flow):
        return None
    slot: Slot = flow.slots[output]
    order = -1 if transposed else 1
    alike = copy.shape == slot.rows.shape[::order] and copy.stride() == slot.rows.strides[::order]
    return slot if alike and (copy.ndim == 2 or not transposed) and copy.device == slot.unit.grid.device else None


@_torch.never_compiled
def _gather_again(saved: _SavedWeight) -> Tensor:
    slot = saved.slot
    if slot.version != saved.version:
        raise changed_since_forward(slot.name)
    if _torch.in_backward():
        whole = passes.call(slot.section).values[slot.index]
    else:  # somebody reads `grad_fn._saved_*`
        with passes.running(forward_activity(f"reading {slot.name} from the graph")):
            whole = passes.call(slot.section).values[slot.index]
    if slot.piece:
        whole = _torch.local_of(whole)
    if whole.dtype is not saved.dtype:
        whole = whole.to(slot.compute_dtype).to(saved.dtype)
    view = whole.as_strided(saved.shape, saved.strides, saved.offset)
    return view if saved.spec is None else _torch.make_dtensor(view, saved.spec)
