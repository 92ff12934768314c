"""`accelerate-awq explain`."""

from accelerate_awq.cli import options
from accelerate_awq.cli.model_options import ModelOptions, with_model_options


@with_model_options()
def explain(
    model: options.ModelName,
    *,
    loading: ModelOptions,
) -> None:
    """Show the device, format, kernels, fusions and graphs that a model runs with."""
    from accelerate_awq import api

    print(api.explain(loading.load(model, must_generate=False)))
