"""A checkpoint's folder, changed so that a kill at any moment leaves the old checkpoint or the new one.

Each save writes into a new folder of shards, and commits by renaming its *ticket*, filled with the manifest, to
`manifest.json`. The ticket is made before the shards and never made again. So once a ticket has been removed, and
the manifest read after that names other shards, no one can come to need these: that makes deleting safe without
locks, even beside another job that saves to the same path.
"""

import contextlib
import errno
import os
import re
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path

from shardwise.checkpoint.manifest import FORMAT, NAME, SHARDS, Manifest, rank_file
from shardwise.checkpoint.tensorfile import checksum, read_header
from shardwise.errors import CheckpointError

_TICKETS = (".ticket", ".claimed")  # in the order in which a ticket has these names
_VISIBLE_SECONDS = 65  # NFS remembers for up to a minute that a folder was missing


class Draft:
    """One save, from its ticket to its commit."""

    def __init__(self, path: Path, shards: str | None = None) -> None:
        self.path = path
        self.shards = shards or f"shards-{secrets.token_hex(8)}"
        self._ticket, self._claimed = (path / f"{self.shards}{suffix}" for suffix in _TICKETS)
        self._made: list[Path] = []
        self._began = False

    def begin(self) -> None:
        """Make the folder of shards, and free the space of saves that were cut short. For one rank."""
        if self.path.is_file():
            raise CheckpointError(f"{self.path} is a file, and a checkpoint is a folder. Choose another path.")
        if (self.path / NAME).exists() and not _saves(self.path):
            with open(self.path / NAME, "rb") as file:
                if FORMAT.encode() not in file.read(100):
                    raise CheckpointError(f"{self.path / NAME} is not a checkpoint's. Save to another folder.")
        self._made = make_folders(self.path)
        earlier = _saves(self.path)  # listed before this save shows, so two that begin together cannot end each other
        self._ticket.touch(exist_ok=False)
        (self.path / self.shards).mkdir()
        self._began = True
        sweep(self.path, earlier)

    def check_visible(self) -> None:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not (self.path / self.shards).is_dir():
            if self._began:
                raise self._overtaken()
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"{self.path} does not hold the folder that rank 0 has just made, so nothing was saved. "
                    "Give every rank the same path, on a file system that all ranks share."
                )
            time.sleep(0.1)

    def add(self, rank: int, write: Callable[[Path], None]) -> None:
        """Write one rank's file. It gets its name only when it is whole and synced."""
        final = self.path / self.shards / rank_file(rank)
        partial = final.with_name(f"{final.name}.part")
        try:
            write(partial)
            partial.replace(final)
            sync_folder(final.parent)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            if isinstance(error, FileNotFoundError):
                raise self._overtaken() from error
            raise CheckpointError(
                f"{final} could not be written: {error.strerror}. Nothing was saved, and what {self.path} held before "
                "is unchanged. Make room, or save elsewhere."
            ) from error

    def is_whole(self, ranks: int) -> bool:
        return set(os.listdir(self.path / self.shards)) >= set(map(rank_file, range(ranks)))

    def commit(self, ranks: int, manifest: Callable[[list[str]], Manifest]) -> bool:
        """Make this save the checkpoint. Of several callers, the one that gets the ticket does, and is told so."""
        try:
            self._ticket.rename(self._claimed)
        except FileNotFoundError:
            return False
        headers = [checksum(read_header(self.path / self.shards / rank_file(rank))[0]) for rank in range(ranks)]
        try:
            with open(self._claimed, "r+b") as file:
                file.write(manifest(headers).to_bytes())
                file.flush()
                os.fsync(file.fileno())
            sync_folder(self.path)  # the shards' name must be on disk before a manifest that needs it
            older = _saves(self.path) - {self.shards}
            self._claimed.replace(self.path / NAME)
        except FileNotFoundError as error:
            raise self._overtaken() from error
        sync_folder(self.path)
        sweep(self.path, older)
        return True

    def finish(self, ranks: int, manifest: Callable[[list[str]], Manifest]) -> None:
        if not self.commit(ranks, manifest):
            raise self._overtaken()

    def is_committed(self) -> bool:
        """Whether some rank has committed. Raises if none can any more."""
        if self._ticket.exists() or self._claimed.exists():
            return False
        if _current(self.path) != self.shards:
            raise CheckpointError(
                f"The save to {self.path} was given up or replaced. Another rank's log says why, if it failed to write."
            )
        return True

    def abandon(self) -> None:
        """Remove what this save wrote, unless it has been committed."""
        with contextlib.suppress(OSError):
            if self._revoke() or _current(self.path) not in (self.shards, _UNKNOWN):
                _delete(self.path / self.shards)
            for folder in self._made:
                folder.rmdir()

    def _revoke(self) -> bool:
        """Take the ticket away. True if there was one, which shows that the save was never committed."""
        for ticket in (self._ticket, self._claimed):
            with contextlib.suppress(FileNotFoundError):
                ticket.unlink()
                return True
        return False

    def _overtaken(self) -> CheckpointError:
        return CheckpointError(
            f"The files of this save were removed from {self.path}, as happens when another process saves there too. "
            "Give each job its own path, and save a model that is not sharded from one rank only."
        )


def sweep(path: Path, saves: set[str]) -> None:
    """Delete those of `saves` that the manifest does not need. What cannot be deleted now is left for the next time."""
    with contextlib.suppress(OSError):
        unfinished = {shards for shards in sorted(saves) if Draft(path, shards)._revoke()}
        # The manifest has the last word: in a copy of the folder, such as rsync makes, a ticket outlives its commit.
        if saves and (current := _current(path)) != _UNKNOWN:
            unneeded = saves - {current}
        else:
            unneeded = set() if (path / NAME).exists() else unfinished
        for shards in sorted(unneeded):
            _delete(path / shards)


def remove(path: Path) -> None:
    """Delete the checkpoint at `path`, and the folder too if nothing else is in it."""
    saves = _saves(path)
    if saves:
        (path / NAME).unlink(missing_ok=True)
    for shards in sorted(saves):
        Draft(path, shards)._revoke()
        _delete(path / shards)
    with contextlib.suppress(OSError):
        path.rmdir()


def was_committed(path: Path) -> bool:
    """Whether a save was ever completed here, whatever has happened to its files since."""
    if (path / NAME).exists():
        return True
    saves = _saves(path)
    if any((path / f"{shards}{suffix}").exists() for shards in saves for suffix in _TICKETS):
        return False
    return any(next((path / shards).glob("rank-*.safetensors"), None) for shards in saves)


def is_checkpoint(path: Path) -> bool:
    """Whether a save was completed here. A run's folder may hold another program's `manifest.json`."""
    return path.is_dir() and bool(_saves(path)) and was_committed(path)


def make_folders(path: Path) -> list[Path]:
    """Make `path` durably, and return the folders that were new, innermost first."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        sync_folder(folder.parent)
    return new


def sync_folder(path: Path) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some file systems have no such thing
            raise
    finally:
        os.close(descriptor)


_UNKNOWN = "unknown"


def _current(path: Path) -> str:
    """The shards that the manifest names. Beside a damaged or missing one, any finished shards may be wanted."""
    try:
        return Manifest.read(path).shards
    except CheckpointError:
        return _UNKNOWN


def _saves(path: Path) -> set[str]:
    pattern = re.compile(f"({SHARDS})({'|'.join(map(re.escape, _TICKETS))})?")
    return {match[1] for name in os.listdir(path) if (match := pattern.fullmatch(name))}


def _delete(shards: Path) -> None:
    if shards.is_symlink():  # it leads to files that someone else put there
        return
    with contextlib.suppress(OSError):
        for name in os.listdir(shards):
            if re.fullmatch(r"rank-\d{5,}\.safetensors(\.part)?", name):
                (shards / name).unlink(missing_ok=True)
        shards.rmdir()
