"""Native CPU kernels: C++ sources, and the code that builds them on first use."""
