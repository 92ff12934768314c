"""`generate` with a compiled decode step. transformers keeps its loop and rules; we answer its `forward` calls."""
