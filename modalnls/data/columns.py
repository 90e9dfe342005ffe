"""One column as people keep it, turned into numbers or labels."""

import re
import unicodedata
from collections.abc import Collection
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from modalnls._typing import Floats, Indices, Mask

# Squares of larger values overflow in a Gram matrix.
LARGEST = 1e100
# Numbers as spreadsheets write them: with separators, currency signs, per cent or brackets.
_WRITTEN_NUMBER = re.compile(r"[\s$€£(+−-]*[.,]?\d[\d.,\s']*([eE][+-]?\d+)?[\s%€$£)]*")
_TIMES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "period")
_OBJECT = np.dtype(object)
_ADVICE = (
    "Fix it where the table is read (read_csv's na_values, decimal, thousands or skiprows), "
    "or convert the column with pandas.to_numeric"
)


def describe_row(index: pd.Index, position: int) -> str:
    """Name a row by its label, adding its position if the label is not unique."""
    label = index[position]
    label = label.item() if isinstance(label, np.generic) else label
    return f"row {label!r}" + ("" if index.is_unique else f" (position {position})")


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


def is_missing(column: pd.Series) -> Mask:
    """Mark NaN, None, NA and blank text."""
    missing = column.isna().to_numpy(dtype=bool)
    if types.is_float_dtype(column.dtype):
        # Nullable and Arrow floats can hold NaN apart from NA.
        return missing | np.isnan(column.to_numpy(dtype=float, na_value=np.nan))
    if types.is_numeric_dtype(column.dtype):
        return missing
    blanks = [value for value in _distinct(column) if isinstance(value, str) and not value.strip()]
    return missing | column.isin(blanks).to_numpy(dtype=bool) if blanks else missing


def _distinct(column: pd.Series) -> list[Any]:
    try:
        return list(column.dropna().unique().tolist())
    except (TypeError, NotImplementedError):
        raise TypeError(f"Column {column.name!r} must hold single numbers or labels.") from None


def _is_real(value: object) -> bool:
    return isinstance(value, Number | np.bool_) and not isinstance(value, complex)


def _is_numeric(column: pd.Series) -> bool:
    return types.is_numeric_dtype(column.dtype) or types.is_bool_dtype(column.dtype)


def holds_times(column: pd.Series) -> bool:
    """Say whether a column holds dates, times or durations."""
    return types.infer_dtype(column).startswith(("date", "time", "period"))


def as_numbers(column: pd.Series) -> Floats:
    """Return float64 values, with NaN where they are missing, or say what is not a number."""
    if types.is_complex_dtype(column.dtype):
        raise TypeError(f"Column {column.name!r} holds complex numbers.")
    if _is_numeric(column):
        return column.to_numpy(dtype=float, na_value=np.nan)
    present = ~is_missing(column)
    values = _distinct(column[present])
    if not all(map(_is_real, values)):
        raise ValueError(f"{_not_numeric(column[present], values)}. {_ADVICE}.")
    numbers = np.full(len(column), np.nan)
    try:
        numbers[present] = column[present].astype(object).to_numpy(dtype=float)
    except OverflowError:
        raise ValueError(f"Column {column.name!r} holds a number that is too large.") from None
    return numbers


def _not_numeric(column: pd.Series, values: list[Any]) -> str:
    """Point at the value that kept the column from being read as numbers."""
    others = [value for value in values if not _is_real(value)]
    unread = pd.to_numeric(pd.Series(map(str, others), dtype=object), errors="coerce").isna()
    culprit = others[int(unread.to_numpy().argmax())]
    position = int((column.astype(object) == culprit).to_numpy(dtype=bool).argmax())
    kind = "the text " if isinstance(culprit, str) else ""
    where = describe_row(column.index, position)
    return f"Column {column.name!r} is not numeric: {where} holds {kind}{culprit!r}"


def as_variable(column: pd.Series) -> Any:
    """Prepare a complete column for a term: as labels, booleans, dates, integers or floats."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        _check_spelling(column)
        levels = pd.Index(column.cat.categories.tolist(), dtype=_OBJECT)
        return pd.Categorical.from_codes(column.cat.codes.to_numpy(), levels, column.cat.ordered)
    if types.is_bool_dtype(column.dtype):
        return as_labels(column)
    if _is_numeric(column):
        return _as_integers(column) if column.dtype.kind in "iu" else as_numbers(column)
    values = _distinct(column)
    if all(isinstance(value, bool | np.bool_) for value in values):
        return as_labels(column)
    if all(map(_is_real, values)):
        return (_as_integers if types.infer_dtype(values) == "integer" else as_numbers)(column)
    if types.infer_dtype(values) in _TIMES:
        return _as_times(column).array
    numeric = sum(_is_real(v) or bool(_WRITTEN_NUMBER.fullmatch(str(v))) for v in values)
    words = all(isinstance(value, str) for value in values)
    if not words or 2 * numeric >= len(values) or len(values) > max(20, len(column) / 2):
        raise ValueError(
            f"{_not_numeric(column, values)}. {_ADVICE}. "
            f"If its values are labels, write C({column.name})."
        )
    return as_labels(column)


def _as_integers(column: pd.Series) -> Any:
    """Return int64 values if they all are exactly that, and floats otherwise."""
    numbers = as_numbers(column)
    limit = 2**53 if column.dtype.kind == "f" else 2**63
    whole = (np.abs(numbers) < limit).all() and (numbers == np.round(numbers)).all()
    return column.to_numpy(dtype=np.int64) if whole else numbers


def _as_times(column: pd.Series) -> pd.Series:
    """Return dates, durations or periods in pandas' own types."""
    if column.dtype == _OBJECT or isinstance(column.dtype, pd.ArrowDtype | pd.CategoricalDtype):
        column = pd.Series(column.tolist(), name=column.name)
    if column.dtype.kind in "Mm" or isinstance(column.dtype, pd.PeriodDtype):
        return column
    try:
        if _is_numeric(column):
            raise ValueError("it holds numbers")
        return pd.to_datetime(column)
    except (ValueError, TypeError) as error:
        raise ValueError(f"Column {column.name!r} cannot be read as dates: {error}") from None


def read_like(column: pd.Series, dtype: Any) -> Any:
    """Prepare a complete column of new data as the training column, of this type, was."""
    if dtype.kind in "fi":
        return _as_integers(column) if dtype.kind == "i" else as_numbers(column)
    if dtype.kind in "Mm" or isinstance(dtype, pd.PeriodDtype):
        times, zone = _as_times(column), getattr(dtype, "tz", None)
        aware = zone and getattr(times.dtype, "tz", None)
        return (times.dt.tz_convert(zone) if aware else times).array
    labels = np.asarray(as_labels(column))
    if dtype.kind == "b":
        if others := [value for value in _distinct(column) if value not in (0, 1)]:
            raise ValueError(f"Column {column.name!r} must be True or False, not {others[0]!r}.")
        return labels.astype(bool)
    if not isinstance(dtype, pd.CategoricalDtype):
        return labels
    # A label that the training data lacked has no place in their order.
    known = dtype.categories.tolist()
    levels = pd.Index(list(dict.fromkeys([*known, *_distinct(column)])), dtype=_OBJECT)
    ordered = dtype.ordered and len(levels) == len(known)
    return pd.Categorical.from_codes(levels.get_indexer(labels.astype(object)), levels, ordered)


def used_part(column: pd.Series, used: Mask, named: Collection[Any]) -> pd.Series:
    """Return the used rows, with no trace of the others.

    Integers that gaps made floats are integers again. Unused categories go, but for ordered ones
    that are `named` in the formula, which comparisons need.
    """
    part = column[used]
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = part.cat.categories
        kept = np.bincount(part.cat.codes, minlength=len(levels)) > 0
        kept |= [part.cat.ordered and level in named for level in levels]
        return part.cat.set_categories(levels[kept])
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f" and column.hasnans:
        return pd.Series(_as_integers(part), part.index, name=part.name)
    return part


def _as_seen(label: str) -> str:
    return " ".join(unicodedata.normalize("NFC", label).split())


def _check_spelling(column: pd.Series) -> list[Any]:
    """Return the distinct labels, refusing two that look alike."""
    values = _distinct(column)
    seen: dict[str, str] = {}
    for value in values:
        if isinstance(value, str) and seen.setdefault(_as_seen(value), value) != value:
            raise ValueError(
                f"Column {column.name!r} has the labels {seen[_as_seen(value)]!a} and {value!a}, "
                "which differ only in spaces or in how their letters are encoded. Make them equal."
            )
    return values


def as_labels(column: pd.Series) -> Any:
    """Prepare a complete column as a factor, with no level that the data lack."""
    values = _check_spelling(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        used = column.cat.remove_unused_categories()
        labels = pd.Index(used.cat.categories.tolist(), dtype=_OBJECT)
        return pd.Categorical.from_codes(used.cat.codes.to_numpy(), labels)  # type: ignore[arg-type]
    if all(isinstance(value, bool | np.bool_) for value in values):
        return column.to_numpy(dtype=bool)
    return np.fromiter(column.tolist(), _OBJECT)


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


#: How a formula can ask for a column to be read.
READERS = {"number": as_numbers, "label": as_labels, "any": as_variable}
