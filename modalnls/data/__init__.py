"""From tables and formulas to checked arrays. pandas and patsy stop here."""
