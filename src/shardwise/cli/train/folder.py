"""The folder given as --out: whose it is, and the log of its steps."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from shardwise.cli.usage import UsageError

LOCK_SECONDS = 3  # a killed run's ranks take a moment to go


@contextlib.contextmanager
def exclusive(out: Path) -> Iterator[None]:
    """Keep a second run from writing to the same folder."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / "run.lock").acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise UsageError(f"Another run is writing to {out}. Give another --out, or stop that run first.") from None
    with lock:
        yield


def claim(out: Path, settings: dict[str, object]) -> None:
    """Record what this run is, or check that the results in the folder come from the same run."""
    record = out / "run.json"
    results = [path for path in (out / name for name in ("checkpoints", "model", "adapter")) if _holds_something(path)]
    if not results and (record.exists() or not (out / "metrics.jsonl").exists()):
        record.write_text(json.dumps(settings, indent=2) + "\n")
        return
    try:
        earlier = dict(json.loads(record.read_text()))
    except (FileNotFoundError, ValueError, TypeError):
        found = results[0] if results else out / "metrics.jsonl"
        raise UsageError(f"{found} exists, and no run.json says that this run made it. Give another --out.") from None
    for name, value in settings.items():
        if earlier.get(name) != value:
            change = "on other data" if name == "data" else f"with --{name} {earlier.get(name)}, not {value}"
            raise UsageError(
                f"{out} holds a run {change}. Give another --out, or repeat that run's command to resume it."
            )


def _holds_something(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


class Metrics:
    """`metrics.jsonl`, a line for each step. Steps that a resumed run makes again are dropped first."""

    def __init__(self, out: Path, steps_done: int) -> None:
        self._path = out / "metrics.jsonl"
        with open(self._path, "a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file.readlines()[:steps_done] if line.endswith(b"\n")))

    def add(self, **values: float) -> None:
        with open(self._path, "a") as file:
            file.write(json.dumps({name: x if math.isfinite(x) else None for name, x in values.items()}) + "\n")
