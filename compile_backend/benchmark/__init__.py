"""What `accelerate-awq bench` measures, and the random checkpoints with which it needs no download."""
