"""Marginal effects."""
