"""Builds the documentation site from docs/ and the docstrings: `make docs`."""
