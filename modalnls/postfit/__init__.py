"""What is computed after a fit: refits, checks, predictions, margins and resampling."""
