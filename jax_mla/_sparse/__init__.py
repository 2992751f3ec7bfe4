"""Sparse prefill, and the products that train it and its indexer."""
