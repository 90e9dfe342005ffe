"""Profiles of the loss along one parameter."""
