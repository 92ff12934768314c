"""`generate` with a compiled decode step. transformers keeps its loop and its rules; we answer its calls to `forward`."""
