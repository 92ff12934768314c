"""An emulator for the part of NVIDIA's PTX that Triton makes of our kernels. What it does not know raises."""
