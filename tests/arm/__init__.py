"""The ARM64 kernels on another CPU, under QEMU. `.ci/arm` runs these checks, and a plain `pytest` does not."""
