"""Refusing an adapter that does not fit its base, of which transformers only warns."""

from collections.abc import Collection

from accelerate_awq.model_patches.errors import CheckpointError
from accelerate_awq.model_patches.loading.plan import listed


def refuse_misfit(name: str, missing: Collection[str], unexpected: Collection[str]) -> None:
    """The names are those of transformers' report on loading the adapter `name`."""
    faults = []
    if unexpected:
        faults.append(f"the model has no place for {listed(sorted(unexpected))}")
    if missing:
        faults.append(f"it has no values for {listed(sorted(missing))}")
    if faults:
        cure = "Use it with the model, and the class of model, that it was trained on."
        raise CheckpointError(f"The adapter {name} does not fit this model: {', and '.join(faults)}. {cure}")
