"""Everything that meets transformers: checkpoint formats, loading, our layers, the cache, and quantisation."""
