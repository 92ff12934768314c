"""Which sequence holds which blocks of the cache, and which blocks stay for texts that begin the same."""
