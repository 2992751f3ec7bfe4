"""Tools for working on the kernels. docs/development.md describes them."""
