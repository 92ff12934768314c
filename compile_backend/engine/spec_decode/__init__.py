"""Speculative decoding: a step also checks draft tokens, and keeps those that it would have chosen anyway."""
