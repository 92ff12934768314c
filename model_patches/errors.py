"""The errors for files that cannot be trusted."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete or contradicts itself. The message names the file or layer, and the cure."""


class MissingWeights(CheckpointError):
    """All that is there fits the model, but does not fill it."""
