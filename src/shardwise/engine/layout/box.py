"""A rectangular block of a tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Box(NamedTuple):
    """Its corner and its shape, within the full tensor."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        shape = tuple(min(a + m, b + n) - s for s, a, m, b, n in zip(start, *self, *other, strict=True))
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def inside(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of this part of `tensor`."""
        for dim, (start, size) in enumerate(zip(*self, strict=True)):
            if size != tensor.shape[dim]:
                tensor = tensor.narrow(dim, start, size)
        return tensor
