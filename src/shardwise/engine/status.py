"""What ranks tell each other at the gate, and the errors for when it does not fit together."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from shardwise.engine.plans import Op, Trace
from shardwise.errors import RankError
from shardwise.transport.team import Team

FORWARD, BACKWARD, GATHERED, CALL, JOIN = "forward", "backward", "gathered", "call", "join"


class Activity(NamedTuple):
    kind: str
    label: str  # for people: "forward of GPT"
    variant: int = 0  # a digest of whatever else predicts its collectives


class Status(NamedTuple):
    kind: str
    label: str
    variant: int
    digest: int  # of the operations that this rank has needed in this round
    need: Op | None  # None when it has finished the round
    more: bool  # whether another round of the same pass, or of the same `join`, will follow
    failure: str | None
    payload: bytes | None


Statuses = dict[Status, int]  # with the ranks that gave each, as bits


def failure_error(team: Team, statuses: Statuses) -> RankError:
    failed = _listing(team, {(f"{s.failure} in {s.label}", m) for s, m in statuses.items() if s.failure})
    others = _listing(team, {(s.label, m) for s, m in statuses.items() if not s.failure})
    return RankError(
        f"An error stopped some ranks ({failed}) while the others went on ({others}), so they are out of step. "
        "Let the error end the job, or have every rank skip the batch before its forward."
    )


def activity_error(team: Team, statuses: Statuses, divergent: bool) -> RankError:
    doing = _listing(team, {(status.label, members) for status, members in statuses.items()})
    if {status.kind for status in statuses} & {CALL, GATHERED}:
        fix = "Every rank must make shardwise's collective calls, at the same point, also if one alone uses the result."
    else:
        fix = (
            "A rank may have caught an error and gone on to its next batch. If ranks are meant to make different "
            f"numbers of forwards and backwards, {'' if divergent else 'shard with divergent=True and '}"
            "put them inside `with shardwise.join(model):`."
        )
    return RankError(f"The ranks are doing different things ({doing}). {fix}")


def divergence_error(team: Team, paths: dict[tuple[Trace, str], int], describe: Callable[[Op], str]) -> RankError:
    """`paths` holds each rank's operations in this round, and words for what it did after the last."""
    steps: list[list[Op | str]] = [[*trace, ending] for trace, ending in paths]
    first = next(column for column in itertools.zip_longest(*steps) if len(set(column)) > 1)
    words = [step if isinstance(step, str) else describe(step) for step in first]
    if len(set(words)) < len(set(first)):
        words = [
            f"{word} (unit {step[1]:08x})" if isinstance(step, tuple) else word
            for word, step in zip(words, first, strict=True)
        ]
    doing = _listing(team, set(zip(words, paths.values(), strict=True)))
    return RankError(
        f"The ranks ran different parts of the model ({doing}). If that is meant (layer drop, a skipped tower, "
        "generation of different lengths), shard the model with divergent=True."
    )


def _listing(team: Team, doing: set[tuple[str, int]], most: int = 8) -> str:
    merged: dict[str, int] = {}
    for words, members in doing:
        merged[words] = merged.get(words, 0) | members
    ordered = sorted(merged.items(), key=lambda item: item[1] & -item[1])
    parts = [f"{team.name(members)}: {words}" for words, members in ordered[:most]]
    return "; ".join(parts + ["..."] * (len(ordered) > most))
