"""Continuous batching: requests join and leave between steps, and share a pool of cache pages."""
