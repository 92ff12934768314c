"""What `accelerate-awq doctor` finds out: versions, whether kernels and graphs are right here, and how fast."""
