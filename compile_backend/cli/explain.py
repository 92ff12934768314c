"""`accelerate-awq explain`."""

from accelerate_awq import api
from accelerate_awq.cli.options import (
    ActivationsOption,
    DeviceOption,
    Dtype,
    DtypeOption,
    ModelName,
    ModeOption,
    QuantizeFlag,
    open_model,
)


def explain(
    model: ModelName,
    quantize: QuantizeFlag = False,
    device: DeviceOption = None,
    dtype: DtypeOption = Dtype.auto,
    mode: ModeOption = "reduce-overhead",
    activations: ActivationsOption = None,
) -> None:
    """Show the device, format, kernels, fusions and graphs that a model runs with."""
    print(api.explain(open_model(model, quantize, device, dtype, mode, activations)))
