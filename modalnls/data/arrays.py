"""A response and columns given as arrays, lists or tables."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from modalnls._typing import Floats, Mask
from modalnls.data.columns import as_numbers, constant_columns, dummy_levels, require_finite
from modalnls.data.dataset import Dataset, Term
from modalnls.data.rows import UserRows, as_series, read_weights
from modalnls.data.tables import as_pandas, as_table, detached, is_pandas, one_thread_at_a_time
from modalnls.exceptions import listing, unknown

# Results compute some things on demand, so they keep their own X unless memory forbids.
_LARGEST_COPY = 10_000_000


def read_arrays(
    endog: Any, exog: Any, weights: Any, missing: str, name: str = "exog", only: Mask | None = None
) -> Dataset:
    """Check and convert `endog` and `exog`, or `only` some rows. A large one is not copied."""
    indexed = is_pandas(endog), is_pandas(exog)
    endog, exog = as_pandas(endog), as_pandas(exog)
    response, table = as_series(endog, "endog"), as_table(exog, name)
    if len(response) != len(table):
        raise ValueError(f"endog has {len(response)} rows, but {name} has {len(table)}.")
    if all(indexed) and not response.index.equals(table.index):
        raise ValueError(
            f"The indexes of endog and {name} differ. Align them, or pass arrays to pair the "
            "rows by position."
        )
    if not table.shape[1]:
        raise ValueError(f"{name} has no columns.")
    index = table.index if indexed[1] else response.index
    named = has_names(exog)
    if named:
        table = detached(table)
        table.index = index
    columns = column_names(table, named)
    y, X = as_numbers(response).copy(), numeric_matrix(table, columns)
    rows = UserRows.every(index, is_pandas(endog) or is_pandas(exog), table if named else None)
    precision = read_weights(rows, weights)
    gaps = {str(response.name): np.isnan(y), **missing_cells(X, columns)}
    rows = rows.complete(gaps, precision, missing)
    rows = rows if only is None else replace(rows, used=rows.used & only)
    if not rows.used.all():
        y, X = y[rows.used], X[rows.used]
    elif X.size <= _LARGEST_COPY:
        X = X.copy()
    require_finite(y, [str(response.name)], rows.labels)
    require_finite(X, columns, rows.labels)
    if not named:
        columns = default_names(X)
    return Dataset(
        y,
        X,
        None if precision is None else precision[rows.used],
        "y" if response.name == "endog" else str(response.name),
        columns,
        [Term(name, np.array([j]), frozenset([name])) for j, name in enumerate(columns)],
        dummy_levels(X, columns),
        rows,
        ColumnEncoder(columns, named),
        pd.DataFrame(X, rows.labels, pd.Index(columns, dtype=object), copy=False),
        weights_name=weights if isinstance(weights, str) else None,
    )


def read_instrumented(
    endog: Any,
    exog: Any,
    endogenous: Any,
    instruments: Any,
    weights: Any,
    missing: str,
    only: Mask | None,
) -> Dataset:
    """Read `exog`, with the names or positions of its `endogenous` columns, and the instruments."""
    if endogenous is None or instruments is None:
        raise ValueError("endogenous and instruments go together. Pass both, or neither.")
    excluded = read_arrays(endog, instruments, None, missing, "instruments", only)
    data = read_arrays(endog, exog, weights, missing, "exog", excluded.rows.used)
    known = {name: j for j, name in enumerate(data.columns)} | {
        j: j for j in range(len(data.columns))
    }
    given: list[Any] = [endogenous] if np.isscalar(endogenous) else list(endogenous)
    if absent := [key for key in given if isinstance(key, bool | np.bool_) or key not in known]:
        raise ValueError(unknown("column of exog in endogenous:", absent[0], data.columns))
    names = (
        excluded.columns if has_names(as_pandas(instruments)) else default_names(excluded.X, "z")
    )
    positions = np.unique([known[key] for key in given]).astype(int)
    return data.instrumented(positions, excluded.X[data.rows.used[excluded.rows.used]], names)


def has_names(exog: Any) -> bool:
    """Say whether the user named the columns."""
    return isinstance(exog, pd.DataFrame | dict) or (is_pandas(exog) and exog.name is not None)


def column_names(table: pd.DataFrame, named: bool, letter: str = "x") -> list[str]:
    """Return the columns' names as text, or x1, x2, ... if they have none."""
    if not named:
        return [f"{letter}{j + 1}" for j in range(table.shape[1])]
    names = [_as_name(label) for label in table.columns]
    if len(set(names)) < len(names):
        repeated = {name for name in names if names.count(name) > 1}
        raise ValueError(f"More than one column is named {listing(map(repr, sorted(repeated)))}.")
    return names


def _as_name(label: Any) -> str:
    if isinstance(label, tuple):
        return "_".join(str(part) for part in label if part != "")
    # In a hypothesis such as "0 = 1", a name that is a number could not be told from one.
    return f"x{label}" if isinstance(label, int | np.integer) else str(label)


def default_names(X: Floats, letter: str = "x") -> list[str]:
    """Name the columns as statsmodels does: const, x1, x2, ..."""
    constant = np.flatnonzero(constant_columns(X) & (X[0] != 0))[:1].tolist() if len(X) else []
    names = [f"{letter}{j + 1}" for j in range(X.shape[1] - len(constant))]
    for j in constant:
        names.insert(j, "const")
    return names


def numeric_matrix(table: pd.DataFrame, names: list[str]) -> Floats:
    """Return the table as float64, with NaN where values are missing."""
    if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in table.dtypes):
        return table.to_numpy(dtype=float)
    return np.column_stack([as_numbers(table.iloc[:, j].rename(n)) for j, n in enumerate(names)])


def missing_cells(X: Floats, names: list[str]) -> dict[str, Mask]:
    """Mark the gaps of each column that has any."""
    if not len(X) or not np.isnan(X.min()):
        return {}
    return {names[j]: np.isnan(X[:, j]) for j in np.flatnonzero(np.isnan(X.min(axis=0)))}


@dataclass(frozen=True)
class ColumnEncoder:
    """Picks the model's columns from new data: by name where both have names, else by position."""

    columns: list[str]
    named: bool

    def factors(self, variables: pd.DataFrame) -> dict[str, list[Any]]:
        """Arrays have no factors."""
        return {}

    def part(self, variable: str) -> tuple["ColumnEncoder", list[int]]:
        """Each variable is one column."""
        return ColumnEncoder([variable], True), [self.columns.index(variable)]

    @property
    def variables(self) -> list[str]:
        """The source columns."""
        return self.columns

    @one_thread_at_a_time()
    def encode(self, data: Any) -> tuple[Floats, UserRows]:
        """Return X for the complete rows of `data`, and which those are."""
        data = as_pandas(data)
        if isinstance(data, pd.Series) and set(self.columns) <= set(map(_as_name, data.index)):
            data = data.to_frame().T
        if np.isscalar(data):
            data = [data]
        table = whole = as_table(as_mapping(data), "exog")
        labels = list(map(_as_name, table.columns))
        tabular = isinstance(data, pd.DataFrame | dict)
        if tabular and (self.named or set(self.columns) <= set(labels)):
            if absent := [name for name in self.columns if name not in labels]:
                raise ValueError(f"The new data lacks the column {listing(map(repr, absent))}.")
            table = table.loc[:, [label in self.columns for label in labels]]
            table = table.set_axis(column_names(table, True), axis=1)[self.columns]
        elif not tabular and np.ndim(data) == 1 and len(self.columns) > 1:
            table = table.T.reset_index(drop=True)
        if table.shape[1] != len(self.columns):
            raise ValueError(
                f"The new data has {table.shape[1]} columns, but the model has {len(self.columns)}."
            )
        X = numeric_matrix(table, self.columns)
        complete = ~np.isnan(np.abs(X).sum(axis=1))
        rows = UserRows(
            table.index, complete, tabular or is_pandas(data), whole if tabular else table
        )
        X = X if complete.all() else X[complete]
        require_finite(X, self.columns, rows.labels)
        return X, rows


def as_mapping(data: Any) -> Any:
    """Let a dict of single values stand for one row."""
    if isinstance(data, dict) and all(np.ndim(value) == 0 for value in data.values()):
        return {name: [value] for name, value in data.items()}
    return data
