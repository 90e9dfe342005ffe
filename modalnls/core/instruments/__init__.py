"""Instruments, and estimation by moments."""
