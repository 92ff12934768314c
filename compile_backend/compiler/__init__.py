"""From a function to one fused graph: the backend and its passes, tracing, and the graphs kept on disk."""
