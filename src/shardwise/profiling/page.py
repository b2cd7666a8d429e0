"""The report as one HTML file that needs nothing else. Names reach it only as escaped text or as JSON."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import os
import string
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from shardwise.profiling.recorder import Recorder
from shardwise.profiling.report import Report, headline, rank_rows, shown, unit_rows, verdict

Timeline = dict[str, list[Any]]


def timeline(recorder: Recorder) -> Timeline:
    """Times are in microseconds, and memory in KiB."""
    stretches = [
        [kind, unit, round(start * 1e6), round(end * 1e6), used >> 10]
        for kind, unit, start, end, used in recorder.stretches
    ]
    return {"stretches": stretches, "stepEnds": [round(end * 1e6) for end in recorder.step_ends]}


def render(title: str, report: Report, names: Sequence[str], timelines: Iterable[Timeline], recorder: Recorder) -> str:
    ranks = [rank.rank for rank in shown(report)]
    slowest = report.slowest_rank if len(report.ranks) > 1 else None
    data = {
        "units": names,
        "slowest": slowest,
        "steps": report.steps,
        "ranks": [{"rank": rank, **its} for rank, its in zip(ranks, timelines, strict=True)],
    }
    laggard = max(range(len(report.units)), key=lambda index: report.units[index].lag)
    files = resources.files("shardwise.profiling")
    script = files.joinpath("page.js").read_text("utf-8")
    return string.Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        title=html.escape(title),
        headline=html.escape(headline(report)),
        verdict=html.escape(verdict(report)),
        memory=html.escape(recorder.memory_kind),
        units=_table(unit_rows(report), marked=None if slowest is None else laggard),
        ranks=_table(rank_rows(report), marked=None if slowest is None else ranks.index(slowest)),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # so a name cannot close the script
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def write(path: Path, text: str) -> None:
    """Replace an earlier page only once the new one is completely written."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _table(rows: Sequence[Sequence[str]], marked: int | None) -> str:
    def row(cells: Sequence[str], tag: str, is_marked: bool = False) -> str:
        opening = '<tr class="slowest">' if is_marked else "<tr>"
        return opening + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "\n".join(row(cells, "td", index == marked) for index, cells in enumerate(rows[1:]))
    return f"<thead>{row(rows[0], 'th')}</thead>\n<tbody>\n{body}\n</tbody>"
