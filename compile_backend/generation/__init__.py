"""From transformers' `generate` and `generate_batch` to the engine."""
