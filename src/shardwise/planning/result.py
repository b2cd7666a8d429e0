"""What `plan` returns, and how it is printed."""

from __future__ import annotations

import dataclasses
import itertools
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from shardwise.text import format_bytes, table

MARGIN = 0.1  # of the memory: for the plan's own error, and for the allocator's


@dataclass(frozen=True)
class PlannedUnit:
    name: str
    parameters: int
    trainable: int
    whole_bytes: int


@dataclass(frozen=True)
class Option:
    """One way to shard. Sizes are bytes on the fullest rank. Each part is at its own largest."""

    strategy: str
    recompute: bool
    offload: bool
    shards: int
    gradients: int
    optimizer: int
    scratch: int  # of the optimizer's step
    gathered: int
    activations: int
    peak: int
    host: int  # what offload keeps in host memory
    sent: int  # in one forward and backward
    fits: bool | None  # None if no memory was given
    call: str


@dataclass(frozen=True)
class Plan:
    """Print it, or read `units`, `options` and `best`."""

    ranks: int
    memory: int | None
    units: tuple[PlannedUnit, ...]
    options: tuple[Option, ...]
    notes: tuple[str, ...]

    @property
    def best(self) -> Option | None:
        """The option that should be fastest of those that fit, with a tenth of the memory to spare if any does."""
        # Offload costs more time than recomputation, and that more than any strategy. Those come fastest first.
        fitting = [option for option in self.options if option.fits]
        if not fitting:
            return None
        best = min(fitting, key=lambda option: (self._is_tight(option), option.offload, option.recompute))
        default = self.option(recompute=best.recompute, offload=best.offload)
        gains_nothing = best.shards == default.shards and best.sent >= 0.98 * default.sent
        return default if gains_nothing and self._verdict(default) == self._verdict(best) else best

    def option(self, strategy: str = "full", *, recompute: bool = False, offload: bool = False) -> Option:
        for option in self.options:
            if (option.strategy, option.recompute, option.offload) == (strategy, recompute, offload):
                return option
        raise KeyError(f"This plan has no option with {strategy=}, {recompute=} and {offload=}. See its notes.")

    def to_dict(self) -> dict[str, Any]:
        """Everything, ready for `json.dumps`."""
        best = self.best and dataclasses.asdict(self.best)
        return {"parameters": self._parameters, **dataclasses.asdict(self), "best": best}

    def __str__(self) -> str:
        ranks = f"{self.ranks:,} rank{'s' * (self.ranks > 1)}"
        memory = f" with {format_bytes(self.memory)} each" if self.memory else ""
        units = f"{len(self.units)} unit{'s' * (len(self.units) > 1)}"
        parts = [
            f"{self._parameters:,} parameters in {units}, on {ranks}{memory}",
            self._unit_table(),
            self._option_table(),
            "\n".join(textwrap.fill(note, 110) for note in self.notes),
            self._advice(),
        ]
        return "\n\n".join(filter(None, parts))

    @property
    def _parameters(self) -> int:
        return sum(unit.parameters for unit in self.units)

    def _is_tight(self, option: Option) -> bool:
        return self.memory is not None and option.peak > self.memory * (1 - MARGIN)

    def _unit_table(self) -> str:
        rows = [("unit", "count", "parameters", "trainable", "whole")]
        for _, run in itertools.groupby(self.units, lambda u: (re.sub(r"\d+", "", u.name), u.parameters, u.trainable)):
            first, *rest = run
            name = f"{first.name} ... {rest[-1].name.rpartition('.')[2]}" if rest else first.name
            sizes = f"{first.parameters:,}", f"{first.trainable:,}", format_bytes(first.whole_bytes)
            rows.append((name, str(1 + len(rest)), *sizes))
        return table(rows)

    def _option_table(self) -> str:
        least = min(option.peak for option in self.options)
        unit, scale = ("GiB", 2**30) if least >= 2**32 else ("MiB", 2**20)
        sizes = ("shards", "gradients", "optimizer", "scratch", "gathered", "activations", "peak", "host", "sent")
        rows: list[tuple[str, ...]] = [("strategy", "with", *sizes, "fits" if self.memory else "")]
        for option in self.options:
            extras = ", ".join(name for name in ("recompute", "offload") if getattr(option, name))
            cells = [_three_digits(nbytes / scale) if (nbytes := getattr(option, name)) else "-" for name in sizes]
            rows.append((option.strategy, extras, *cells, self._verdict(option)))
        title = f"{unit} per rank. The parts are not all at their largest at once. What is sent is for one step."
        return f"{title}\n{table(rows, left=(0, 1, len(rows[0]) - 1))}"

    def _verdict(self, option: Option) -> str:
        if self.memory is None:
            return ""
        if option.fits:
            return "barely" if self._is_tight(option) else "yes"
        return "no" if option.peak > self.memory else "no (host)"

    def _advice(self) -> str:
        if self.memory is None:
            return f"Give the memory of a rank to see what fits. The default is:\n    {self.option().call}"
        if self.best is not None:
            how = "fits, with little to spare" if self._is_tight(self.best) else "fits"
            return f"This {how}, and should be the fastest that does:\n    {self.best.call}"
        least = min(self.options, key=lambda option: (option.peak, option.host))
        remedies = {
            "a smaller batch or shorter sequences": least.activations,
            "smaller units or a narrower compute dtype": least.gathered,
            "more ranks": least.shards + least.gradients + least.optimizer,
        }
        remedy = max(remedies, key=remedies.__getitem__) if least.peak > self.memory else "more hosts"
        return f"Nothing fits. Try {remedy}. The least is {format_bytes(least.peak)}, with:\n    {least.call}"


def _three_digits(size: float) -> str:
    return f"{size:,.{(size < 99.95) + (size < 9.995)}f}"
