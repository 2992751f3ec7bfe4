"""The portable path: plain JAX, in memory that grows at most linearly with length."""
