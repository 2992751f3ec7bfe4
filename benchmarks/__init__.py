"""Times jax_mla beside its peers: `python -m benchmarks --help`."""
