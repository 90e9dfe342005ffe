"""One column as people keep it, turned into numbers or labels."""

import re
import unicodedata
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from modalnls._typing import Floats, Mask

# Numbers as spreadsheets write them: with separators, currency signs, per cent or brackets.
_WRITTEN_NUMBER = re.compile(r"[\s$€£(+−-]*[.,]?\d[\d.,\s']*([eE][+-]?\d+)?[\s%€$£)]*")
_ADVICE = (
    "Fix it where the table is read (read_csv's na_values, decimal, thousands or skiprows), "
    "or convert the column with pandas.to_numeric"
)


def describe_row(index: pd.Index, position: int) -> str:
    """Name a row by its label, adding its position if the label is not unique."""
    label = index[position]
    label = label.item() if isinstance(label, np.generic) else label
    return f"row {label!r}" + ("" if index.is_unique else f" (position {position})")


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
    """Prepare a complete column for patsy, which takes text and booleans as factors."""
    if isinstance(column.dtype, pd.CategoricalDtype) or types.is_bool_dtype(column.dtype):
        return as_labels(column)
    if _is_numeric(column):
        return as_numbers(column)
    values = _distinct(column)
    if all(isinstance(value, bool | np.bool_) for value in values):
        return as_labels(column)
    if all(map(_is_real, values)):
        return as_numbers(column)
    numeric = sum(_is_real(v) or bool(_WRITTEN_NUMBER.fullmatch(str(v))) for v in values)
    words = all(isinstance(value, str) for value in values)
    if not words or 2 * numeric >= len(values) or len(values) > max(20, len(column) / 2):
        raise ValueError(
            f"{_not_numeric(column, values)}. {_ADVICE}. "
            f"If its values are labels, write C({column.name})."
        )
    return as_labels(column)


def without_gaps(column: pd.Series, used: Mask) -> pd.Series:
    """Return the used rows, as integers again if only missing values made them floats."""
    part = column[used]
    floats = isinstance(column.dtype, np.dtype) and column.dtype.kind == "f"
    if floats and column.hasnans and (part % 1 == 0).all() and (part.abs() < 2**53).all():
        return part.astype(np.int64)
    return part


def _as_seen(label: str) -> str:
    return " ".join(unicodedata.normalize("NFC", label).split())


def as_labels(column: pd.Series) -> Any:
    """Prepare a complete column as a factor, with no level that the data lack."""
    values = _distinct(column)
    seen: dict[str, str] = {}
    for value in values:
        if isinstance(value, str) and seen.setdefault(_as_seen(value), value) != value:
            raise ValueError(
                f"Column {column.name!r} has the labels {seen[_as_seen(value)]!a} and {value!a}, "
                "which differ only in spaces or in how their letters are encoded. Make them equal."
            )
    if isinstance(column.dtype, pd.CategoricalDtype):
        used = column.cat.remove_unused_categories()
        labels = pd.Index(used.cat.categories.tolist(), dtype=object)
        return pd.Categorical.from_codes(used.cat.codes.to_numpy(), labels)  # type: ignore[arg-type]
    if all(isinstance(value, bool | np.bool_) for value in values):
        return column.to_numpy(dtype=bool)
    return np.array(column.tolist(), dtype=object)
