"""What the user gets back: results, tests, tables and plots."""
