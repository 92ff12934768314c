"""A stock model over a packed batch and the paged cache."""
