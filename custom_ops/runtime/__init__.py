"""What running on a device needs beside kernels: graph capture, streams, transfers, interrupts and the disk cache."""
