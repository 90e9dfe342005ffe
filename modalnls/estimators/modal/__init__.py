"""Modal regression: its bandwidth, its spread, and the rows that take part."""
