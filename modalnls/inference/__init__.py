"""Inference on arrays: the sandwich, tests and resampling."""
