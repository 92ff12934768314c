"""`accelerate-awq explain`."""

from accelerate_awq.cli import options


def explain(
    model: options.ModelName,
    quantize: options.QuantizeFlag = False,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    mode: options.ModeOption = "reduce-overhead",
    activations: options.ActivationsOption = None,
    speculate: options.SpeculateFlag = True,
    revision: options.RevisionOption = None,
    trust_remote_code: options.TrustRemoteCodeFlag = False,
) -> None:
    """Show the device, format, kernels, fusions and graphs that a model runs with."""
    from accelerate_awq import api

    hub = options.hub(revision, trust_remote_code)
    loaded = options.open_model(model, quantize, device, dtype, mode, activations, hub=hub, speculate=speculate)
    print(api.explain(loaded))
