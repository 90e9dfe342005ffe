"""The single-index varying-coefficient model."""
