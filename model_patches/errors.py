"""The error for files that cannot be trusted."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete or contradicts itself. The message names the file or layer, and the cure."""
