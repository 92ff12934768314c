"""The ops, their references, and the kernels that each device has for them."""
