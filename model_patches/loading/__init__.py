"""Our loader inside `from_pretrained`."""
