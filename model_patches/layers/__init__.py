"""The modules that hold 4-bit weights."""
