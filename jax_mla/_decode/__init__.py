"""Attention over latent rows: decode against a paged cache, dense or sparse."""
