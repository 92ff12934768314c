"""Serving a model with no head: `/v1/embeddings`."""
