"""Whether a function of a table gives each row a value that depends on that row alone.

The function returns an array of floats or a Categorical, and raises ValueError if it cannot.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from modalnls._typing import Indices

Function = Callable[[pd.DataFrame], Any]

# In ranges of the column: enough to set off a rule such as "clip at five standard deviations".
_FAR = 10
# Each column tried costs passes over all the columns, so a wide term tries only its first few.
_MOST_COLUMNS = 4


def changes_in_parts(function: Function, table: pd.DataFrame, whole: Any, parts: int) -> bool:
    """Compute every row again among other neighbours, and say whether any departs from `whole`.

    The rows are sorted by its columns and by the result, and cut into `parts`. A mean, an
    extreme, a quantile or a rank then differs from part to part. Each part's ends also go alone.
    """
    first = whole[:, 0] if whole.ndim > 1 else whole
    keys = [*(column for _, column in table.iloc[:, :_MOST_COLUMNS].items()), first]
    return not all(
        _reproduces(function, table, rows, whole) for key in keys for rows in _parts(key, parts)
    )


def reacts_to_far_rows(function: Function, table: pd.DataFrame) -> bool:
    """Say whether a row beyond the data's range and the data affect each other."""
    n, numeric = len(table), table.select_dtypes(["int64", "float64"])
    for name, column in numeric.iloc[:, :_MOST_COLUMNS].items():
        step = _FAR * (column.max() - column.min())
        for far in (column.max() + step, column.min() - step):
            longer = table.take([*range(n), 0]).reset_index(drop=True)
            longer[name] = np.append(column, far)
            try:
                whole = function(longer)
            except ValueError:
                continue  # The row is outside the function's domain.
            if not all(_reproduces(function, longer, r, whole) for r in (np.arange(n), [n, n])):
                return True
    return False


def _parts(key: Any, count: int) -> Iterator[Indices]:
    sortable = np.asarray(key) if key.dtype.kind in "fiM" else pd.factorize(key)[0]
    order = np.argsort(sortable, kind="stable")
    # A lone row goes twice, since code that squeezes its arrays would lose the dimension.
    yield order[[-1, -1]]
    for part in np.array_split(order, min(count, len(order))):
        yield part[[0, 0]]
        if len(part) > 1:
            yield part[::-1]


def _reproduces(function: Function, table: pd.DataFrame, rows: Any, whole: Any) -> bool:
    try:
        found, expected = function(table.take(rows).reset_index(drop=True)), whole[rows]
    except ValueError:
        return False
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind == "f":
        sizes = np.abs(expected[np.isfinite(expected)])
        rounding = 1e-9 * np.median(sizes) if sizes.size else 0.0
        return np.allclose(found, expected, rtol=1e-9, atol=rounding, equal_nan=True)
    places = {label: code for code, label in enumerate(expected.categories)}
    # The last entry keeps the code of a missing label, -1.
    codes = np.array([*(places.get(label, -2) for label in found.categories), -1])
    return np.array_equal(codes[found.codes], expected.codes)
