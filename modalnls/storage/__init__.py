"""Saving and loading. `docs/saving.rst` describes the format."""
