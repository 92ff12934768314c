"""Choosing among a kernel's configurations by measuring, and checking the choice against the reference."""
