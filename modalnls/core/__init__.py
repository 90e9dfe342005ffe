"""Rows, losses, penalties and terms, the objective that they form, and its solver."""
