"""The checked data of a model, and the link back to the user's rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from modalnls._typing import Floats, Indices, Mask
from modalnls.data.columns import as_numbers, describe_row
from modalnls.data.tables import as_pandas, is_pandas
from modalnls.exceptions import unknown
from modalnls.functions.base import MeanFunction

# Squares of larger values overflow in a Gram matrix.
LARGEST = 1e100


@dataclass(frozen=True)
class UserRows:
    """The user's rows, and which of them are used.

    `labelled` says whether the input was a table or a column of one. Names are looked up among
    the columns of `table`, then the levels of `index`.
    """

    index: pd.Index
    used: Mask
    labelled: bool
    table: pd.DataFrame | None = None

    @cached_property
    def labels(self) -> pd.Index:
        """The labels of the rows in use."""
        return self.index if self.used.all() else self.index[self.used]

    def describe(self, position: int) -> str:
        """Name the used row at this position."""
        return describe_row(self.index, int(np.flatnonzero(self.used)[position]))

    def align(self, values: Any, name: str) -> pd.Series:
        """Return one value for each used row, given a name, a Series or a sequence."""
        if isinstance(values, str):
            if self.table is None and values not in self.index.names:
                raise ValueError(f"{name}={values!r} names a column, but the data has no names.")
            table = pd.DataFrame(index=self.index) if self.table is None else self.table
            return column_of(table, values)[self.used]
        column = as_series(values, name)
        if self.labelled and is_pandas(values):
            if column.index.equals(self.index):
                return column[self.used]
            if column.index.equals(self.labels):
                return column
            if not (column.index.is_unique and self.index.is_unique):
                raise ValueError(f"The index of {name} differs from the data's and has duplicates.")
            absent = ~self.labels.isin(column.index)
            if absent.any():
                raise ValueError(
                    f"The index of {name} lacks {self.describe(int(absent.argmax()))}."
                )
            return column.reindex(self.labels)
        if len(column) == len(self.used):
            column = column[self.used]
        if len(column) != len(self.labels):
            raise ValueError(f"{name} has {len(column)} rows, but the data has {len(self.used)}.")
        return column.set_axis(self.labels)


def names_in(table: pd.DataFrame) -> list[Any]:
    """Return the names of the index's levels, then of the columns."""
    return [*(name for name in table.index.names if name is not None), *table.columns]


def column_of(table: pd.DataFrame, name: Any) -> pd.Series:
    """Return the one column with this name, or else the index's level."""
    if name not in table.columns:
        if name not in table.index.names:
            raise ValueError(unknown("column", name, names_in(table)))
        return pd.Series(table.index.get_level_values(name), table.index)
    column = table[name]
    if isinstance(column, pd.DataFrame):
        raise ValueError(f"The data has more than one column named {name!r}.")
    return column


def as_table(values: Any, name: str) -> pd.DataFrame:
    """View anything array-like as a table, with one column if it has one dimension."""
    values = as_pandas(values)
    if isinstance(values, pd.DataFrame):
        return values
    if isinstance(values, pd.Series):
        return values.to_frame(name if values.name is None else values.name)
    try:
        if isinstance(values, dict):
            return pd.DataFrame({key: _unlabelled(column) for key, column in values.items()})
        if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
            return pd.DataFrame({0: pd.Series(values)})
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(float), np.nan)
        array = np.asarray(values)
        if array.dtype.kind in "US":
            # numpy turns every number into text if one value is.
            array = np.asarray(values, dtype=object)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not a rectangular table: {error}") from None
    if array.ndim not in (1, 2):
        kind = f"shape {array.shape}" if array.ndim else f"a {type(values).__name__}"
        raise ValueError(f"{name} must have one or two dimensions, but is {kind}.")
    return pd.DataFrame(array, copy=False)


def _unlabelled(column: Any) -> Any:
    """A column from another library has no index, so it pairs with its neighbours by position."""
    converted = as_pandas(column)
    return column if converted is column else converted.array


def as_series(values: Any, name: str) -> pd.Series:
    """View a vector or a one-column table as a Series; it takes `name` if it has none."""
    table = as_table(values, name)
    if table.shape[1] != 1:
        raise ValueError(f"{name} must have one column, but has {table.shape[1]}.")
    column = table.iloc[:, 0]
    return column if isinstance(column.name, str) else column.rename(name)


def read_weights(rows: UserRows, weights: Any) -> Floats | None:
    """Return the precision weights of every row, with NaN where they are missing."""
    if weights is None:
        return None
    values = as_numbers(rows.align(weights, "weights"))
    bad = (values < 0) | (values > LARGEST)
    if bad.any():
        first = int(bad.argmax())
        raise ValueError(
            f"weights must be finite and not negative, but {rows.describe(first)} "
            f"has {values[first]}."
        )
    return values


def usable_rows(
    index: pd.Index, gaps: dict[str, Mask], weights: Floats | None, missing: str
) -> Mask:
    """Mark the complete rows with a weight above 0; `gaps` marks what each column lacks."""
    if missing not in ("raise", "drop"):
        raise ValueError(unknown("value for missing", missing, ["raise", "drop"]))
    if not len(index):
        raise ValueError("The data has no rows.")
    used = np.ones(len(index), dtype=bool) if weights is None else weights != 0
    if weights is not None:
        gaps = {**gaps, "weights": np.isnan(weights)}
    for name, gap in gaps.items():
        if gap.all():
            raise ValueError(f"Column {name!r} is missing (NaN) in every row.")
        if missing == "raise" and gap.any():
            raise ValueError(
                f"Column {name!r} is missing (NaN) in {describe_row(index, int(gap.argmax()))}. "
                'Pass missing="drop" to leave such rows out.'
            )
        used &= ~gap
    if not used.any():
        raise ValueError("No rows are left: each has a missing value or a weight of 0.")
    return used


def require_finite(values: Floats, names: list[str], labels: pd.Index) -> None:
    """Refuse infinite, undefined and absurdly large values, naming the first."""
    if values.size and not (values.min() > -LARGEST and values.max() < LARGEST):
        bad = ~(np.abs(values.reshape(len(values), -1)) < LARGEST)
        row, column = np.argwhere(bad)[0]
        value = values.reshape(len(values), -1)[row, column]
        problem = f"beyond the limit of {LARGEST:g}" if np.isfinite(value) else "not finite"
        raise ValueError(
            f"{names[column]!r} is {problem} in {describe_row(labels, int(row))}: it is {value}."
        )


class ColumnGroup(NamedTuple):
    """A term: its columns of X, the factors it multiplies, and other names that users call it."""

    name: str
    columns: range
    factors: frozenset[str]
    aliases: tuple[str, ...] = ()
    #: For a lone factor: its levels, and the row of the design matrix for each.
    coding: tuple[tuple[Any, ...], Floats] | None = None


class Encoder(Protocol):
    """Turns new data into X."""

    def encode(self, data: Any) -> tuple[Floats, UserRows]:
        """Return X for the complete rows of `data`, and which those are."""

    def factors(self, variables: pd.DataFrame) -> dict[str, list[Any]]:
        """Return the levels of the variables that are factors, with the reference first."""


@dataclass(frozen=True)
class Dataset:
    """The rows in use, as finite float64 arrays, with their names.

    Attributes
    ----------
    levels : dict
        The rows of each factor level and dummy, by name.
    variables : DataFrame
        The source columns that X is built from, for the rows in use.
    sources : dict
        Every column that a formula names, for the rows in use.
    weights_name : str or None
        The column of the weights, if they were given by name; new tables may have it too.
    """

    y: Floats
    X: Floats
    weights: Floats | None
    response: str
    columns: list[str]
    groups: list[ColumnGroup]
    levels: dict[str, Indices]
    rows: UserRows
    encoder: Encoder
    variables: pd.DataFrame
    sources: dict[str, pd.Series] = field(default_factory=dict)
    weights_name: str | None = None

    def encode(self, exog: Any) -> tuple[Floats, UserRows]:
        """Return X for the complete rows of new data, or for the rows in use if None."""
        if exog is not None:
            return self.encoder.encode(exog)
        return self.X, UserRows(
            self.rows.labels, np.ones(len(self.y), dtype=bool), self.rows.labelled
        )

    def evaluate(self, g: MeanFunction, beta: Floats, exog: Any) -> Any:
        """Return g for each row of `exog`, with NaN for an incomplete one."""
        X, rows = self.encode(exog)
        values = np.full(len(rows.used), np.nan)
        with np.errstate(all="ignore"):
            values[rows.used] = g.value(X, beta)
        return pd.Series(values, rows.index) if rows.labelled else values

    def emptied(self) -> "Dataset":
        """Return the names and the encoder, with no rows."""
        rows = UserRows(pd.RangeIndex(0), np.zeros(0, dtype=bool), self.rows.labelled)
        y, X, variables = np.zeros(0), np.zeros((0, self.X.shape[1])), pd.DataFrame()
        return replace(
            self, y=y, X=X, weights=None, levels={}, rows=rows, variables=variables, sources={}
        )


def dummy_levels(X: Floats, names: list[str]) -> dict[str, Indices]:
    """Return the rows with the rarer value of each two-valued column."""
    head = X[:64]
    levels = {}
    for j in np.flatnonzero(((head == head.min(axis=0)) | (head == head.max(axis=0))).all(axis=0)):
        column = X[:, j]
        low, high = column.min(), column.max()
        upper = column == high
        if low < high and (upper | (column == low)).all():
            value = high if 2 * upper.sum() <= len(X) else low
            levels[f"{names[j]} = {value:g}"] = np.flatnonzero(column == value)
    return levels


def constant_columns(X: Floats) -> Mask:
    """Mark the columns that take one value."""
    constant = (X[:64] == X[0]).all(axis=0)
    for j in np.flatnonzero(constant):
        constant[j] = (X[:, j] == X[0, j]).all()
    return constant
