"""The paged cache: its formats, and writing and reading its rows."""
