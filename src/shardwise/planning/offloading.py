"""`offload="activations"` on hollow tensors, by the engine's own rules for what moves when."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise.engine import SMALLEST_OFFLOADED, SavedSpan, Stages
from shardwise.planning.hollow import Geometry, Hollow, Memory


class HollowOffload(Stages):
    """`pack` and `unpack` are its saved-tensor hooks. `host` counts the pinned bytes, as torch rounds them."""

    def __init__(self, allocate: Callable[[int], Memory], activation_bytes: Callable[[Tensor], int]) -> None:
        super().__init__()
        self.allocate, self._activation_bytes = allocate, activation_bytes
        self.host = 0

    def pack(self, tensor: Tensor) -> Any:
        nbytes = self._activation_bytes(tensor)
        if not isinstance(tensor, Hollow) or nbytes < SMALLEST_OFFLOADED:
            return tensor.detach()
        stage = self.current()
        span = stage.spans.setdefault(id(tensor.memory), _HollowSpan(self, tensor.memory, nbytes))
        return stage, span, Geometry.of(tensor)

    def unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        stage, span, layout = saved
        self.use(stage)
        span.to_device()
        return Hollow.of(layout, span.memory)


class _HollowSpan(SavedSpan):
    def __init__(self, offload: HollowOffload, memory: Memory, nbytes: int) -> None:
        self.memory: Memory | None = memory
        self._offload, self._nbytes, self._on_host = offload, nbytes, False

    def to_host(self) -> None:
        self._offload.host += 0 if self._on_host else 1 << (self._nbytes - 1).bit_length()
        self._on_host = True

    def drop(self) -> None:
        if self._on_host:
            self.memory = None

    def to_device(self) -> None:
        self.memory = self.memory or self._offload.allocate(self._nbytes)
