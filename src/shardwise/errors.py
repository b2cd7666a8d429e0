"""The errors that shardwise raises. Each message gives the cause, then the fix."""


class ShardingError(RuntimeError):
    """The program did something that cannot give the unsharded result."""


class RankError(ShardingError):
    """The ranks did different things, or one of them failed, died or never came."""


class CheckpointError(ShardingError):
    """A checkpoint or a file of weights cannot be written, is damaged, or does not fit the model."""
