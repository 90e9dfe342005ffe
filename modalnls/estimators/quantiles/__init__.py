"""Composite quantile regression."""
