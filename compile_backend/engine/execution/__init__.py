"""The second stage of a step: the model, its head and the sampler, on the device."""
