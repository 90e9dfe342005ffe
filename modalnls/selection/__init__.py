"""Choosing the terms: the path proposes them, and one criterion decides."""
