"""Which tensors of a collective travel together."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)


class Message(NamedTuple, Generic[K]):
    """Tensors that travel as one. A rank's part of it is its chunk of each member, end to end."""

    kind: K  # what the members have in common, such as their dtype
    members: tuple[int, ...]
    chunks: tuple[int, ...]
    offsets: tuple[int, ...]
    length: int


def messages(tensors: Iterable[tuple[int, K, int, int]], pack_below: int) -> list[Message[K]]:
    """Give each large tensor its own message, which needs no copy, and pack the small ones of each kind.

    A tensor is given as its index, its kind, its elements a rank and its bytes an element.
    """
    groups: dict[tuple[K, int | None], dict[int, int]] = {}
    for index, kind, chunk, itemsize in tensors:
        groups.setdefault((kind, None if chunk * itemsize < pack_below else index), {})[index] = chunk
    return [_message(kind, group) for (kind, _), group in groups.items()]


def _message(kind: K, chunks: dict[int, int]) -> Message[K]:
    *offsets, length = itertools.accumulate(chunks.values(), initial=0)
    return Message(kind, tuple(chunks), tuple(chunks.values()), tuple(offsets), length)
