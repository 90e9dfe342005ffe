"""Results as reStructuredText tables."""

import pandas as pd

Row = dict[str, str]


def mean(values: pd.Series, digits: int = 3) -> str:
    """The mean, with its Monte Carlo standard error."""
    return f"{values.mean():.{digits}f} ({values.sem():.{digits}f})"


def share(values: pd.Series) -> str:
    """The share of all draws, in which a failed fit counts as a miss."""
    return f"{values.fillna(0).mean():.3f}"


def failures(results: pd.DataFrame) -> str:
    """The number of draws that raised or did not converge."""
    return str(int(results["failed"].sum()))


def render(rows: list[Row]) -> str:
    """Lay out rows that have the same keys."""
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rule = "  ".join("=" * width for width in widths)
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([rule, lines[0], rule, *lines[1:], rule, ""])
