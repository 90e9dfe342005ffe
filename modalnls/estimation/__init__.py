"""Estimation on arrays: a mean function, a loss and a penalty, handed to one solver."""
