"""Tensor parallel: one model over the processes that `torchrun` starts."""
