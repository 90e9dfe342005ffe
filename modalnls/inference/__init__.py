"""Estimating equations and their covariance, on arrays."""
