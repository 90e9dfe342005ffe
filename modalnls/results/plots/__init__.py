"""Plots of a fit. They need matplotlib, which is an optional dependency."""
