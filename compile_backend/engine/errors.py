"""The engine's errors."""

# What a user can try after a fault of the device.
DEVICE_FAULT_HINT = 'mode="eager" in accelerate_awq or load, or ACCELERATE_AWQ_DISABLE_KERNELS=all'


class Unsupported(ValueError):
    """The model, or one call of it, cannot run on the engine. The message says why."""


class NonFiniteLogits(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "The model's logits are NaN or infinite, or the settings forbid every token. If the model is in float16, "
            "it may overflow: load it in bfloat16 or float32. Otherwise check its weights and the generation config."
        )
