"""The order of collectives that the ranks expect a pass to take, learned from what they needed before.

All ranks feed their plans the same facts, so all hold the same plans. A wrong plan costs time, never correctness.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Hashable, Sequence

# An operation is (kind, the unit's uid, detail). It is made of plain integers since it is sent and hashed.
Op = tuple[int, int, int]
Trace = tuple[Op, ...]

GATHER = 0  # detail: twice the section's index, plus 1 for a private copy in the stored dtype
VISIT = 1  # of a unit that is still whole: it moves nothing, and only opens a round
REDUCE = 2  # detail: the parameters, as bits
REDUCE_FOR_CALLER = 3  # for `autograd.grad`, which returns gradients and cannot be given any later

MOST_PLANS = 64
MOST_TRACES = 8


class Plans:
    def __init__(self) -> None:
        self._plans: dict[Hashable, _Plan] = {}

    def order(self, key: Hashable) -> Sequence[Op]:
        plan = self._plans.get(key)
        return plan.order if plan else ()

    def learn(self, key: Hashable, traces: list[Trace], goes_early: Callable[[Op], bool]) -> None:
        plan = self._plans[key] = self._plans.pop(key, _Plan())  # to the end: the most recently used
        plan.learn(traces, goes_early)
        if len(self._plans) > MOST_PLANS:
            del self._plans[next(iter(self._plans))]


class _Plan:
    """Covers the recent traces, so that passes that vary still find their way, until one comes twice in a row."""

    def __init__(self) -> None:
        self.order: list[Op] = []
        self._recent: list[Trace] = []
        self._last: list[Trace] = []

    def learn(self, traces: list[Trace], goes_early: Callable[[Op], bool]) -> None:
        if traces == self._last:
            if self._recent == traces:
                return
            self._recent = traces
        else:
            self._recent = list(dict.fromkeys(traces + self._recent))[:MOST_TRACES]
        self._last = traces
        self.order = hoist(cover(self._recent), goes_early)


def cover(traces: Sequence[Trace]) -> list[Op]:
    """A short sequence that holds the traces in order, or as many of them as fit in twice the longest."""
    merged, limit = list(traces[0]), 2 * max(map(len, traces))
    for trace in traces[1:]:
        wider: list[Op] = []
        for tag, i, j, k, n in difflib.SequenceMatcher(None, merged, trace, autojunk=len(trace) > 2000).get_opcodes():
            wider += merged[i:j] if tag == "equal" else [*merged[i:j], *trace[k:n]]
        if len(wider) <= limit:
            merged = wider
    return merged


def hoist(order: Sequence[Op], goes_early: Callable[[Op], bool]) -> list[Op]:
    """Move gathers ahead of the reduces just before them, so that they can start before those gradients exist."""
    hoisted: list[Op] = []
    reduces: list[Op] = []
    for op in order:
        if op[0] >= REDUCE:
            reduces.append(op)
        else:
            hoisted += [op, *reduces] if op[0] == GATHER and goes_early(op) else [*reduces, op]
            reduces = []
    return hoisted + reduces
