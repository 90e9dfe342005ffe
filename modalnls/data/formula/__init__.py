"""Formulas. Only this package knows patsy's terms and design matrices."""
