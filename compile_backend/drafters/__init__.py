"""Trained proposers of draft tokens, for the option `draft`."""
