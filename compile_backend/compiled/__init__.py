"""A function as one fused graph: traced, saved for later processes, and recorded for replay."""
