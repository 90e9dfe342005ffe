"""The models, which join data, estimation, inference and results."""
