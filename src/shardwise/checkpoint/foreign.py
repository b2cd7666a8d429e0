"""Checkpoints of `torch.distributed.checkpoint`, which must not be taken for an empty or a damaged folder."""

import glob
from pathlib import Path

from shardwise.errors import CheckpointError


def refuse_torch_checkpoint(path: Path, depth: int = 1) -> None:
    """Raise if `path` is one, or holds one up to `depth` folders down. Trainers put theirs one folder down."""
    for level in range(depth + 1):
        if found := glob.glob("*/" * level + "*.distcp", root_dir=path):
            folder = (path / max(found, key=lambda name: (len(name), name))).parent  # of numbered ones, the last
            raise CheckpointError(
                f"{folder} was saved by torch.distributed.checkpoint, whose format shardwise does not read. To bring "
                "it over, load it once into the sharded model with torch.distributed.checkpoint.load, as the program "
                "that saved it would, and write it again with shardwise.save, Checkpoints.save or shardwise.export. "
                "To do without it, move it away."
            )
