"""Choosing the keys for sparse attention."""
