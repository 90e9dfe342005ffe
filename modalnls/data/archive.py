"""A file of JSON and plain arrays, which depends on no class's name or layout.

It is a zip archive, as written by `numpy.savez`. The member `document` holds UTF-8 JSON, in which
{"$array": name} stands for another member, and the other "$" objects for pandas columns, indexes
and the labels that JSON lacks.
"""

import json
import os
import uuid
from datetime import date, datetime
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


def write(path: str | PathLike[str], document: dict[str, Any]) -> None:
    """Replace the file only once the new one is complete."""
    arrays: dict[str, Any] = {}
    text = json.dumps(document, default=lambda value: _encode(value, arrays))
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            np.savez(file, document=np.frombuffer(text.encode(), dtype=np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: str | PathLike[str]) -> Any:
    """Return the document, with its arrays and columns in place."""
    with open(path, "rb") as file, np.load(file, allow_pickle=False) as members:
        text = members["document"].tobytes().decode()
        return json.loads(text, object_hook=lambda item: _decode(item, members))


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray) and value.dtype != object:
        arrays[name := f"array{len(arrays)}"] = value
        return {"$array": name}
    if isinstance(value, pd.RangeIndex):
        return {"$range": [value.start, value.stop, value.step, value.name]}
    if isinstance(value, pd.MultiIndex):
        return {"$levels": [value.get_level_values(j) for j in range(value.nlevels)]}
    if isinstance(value, pd.Index):
        return {"$index": [pd.Series(value), value.name]}
    if isinstance(value, pd.Series):
        return _encode_column(value)
    return _encode_label(value)


def _encode_column(column: pd.Series) -> dict[str, Any]:
    if isinstance(column.dtype, pd.CategoricalDtype):
        labels = column.cat
        return {"$categorical": [labels.codes.to_numpy(), labels.categories, labels.ordered]}
    if isinstance(column.dtype, np.dtype) and column.dtype != object:
        return {"$column": column.to_numpy()}
    codes, values = pd.factorize(column)
    return {"$labels": [codes, values.tolist()]}


def _encode_label(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if isinstance(value, datetime):
        return {"$time": [value.isoformat(), getattr(value.tzinfo, "key", None)]}
    if isinstance(value, date):
        return {"$date": value.isoformat()}
    if isinstance(value, Decimal):
        return {"$decimal": str(value)}
    if isinstance(value, pd.Period):
        return {"$period": [value.ordinal, value.freqstr]}
    if isinstance(value, pd.Interval):
        return {"$interval": [value.left, value.right, value.closed]}
    raise TypeError(f"Cannot save the value {value!r}, of type {type(value).__name__}.")


def _decode(item: dict[str, Any], members: Any) -> Any:
    match item:
        case {"$array": name}:
            return members[name]
        case {"$range": [start, stop, step, name]}:
            return pd.RangeIndex(start, stop, step, name=name)
        case {"$levels": levels}:
            return pd.MultiIndex.from_arrays(levels)
        case {"$index": [column, name]}:
            return pd.Index(column.infer_objects(), name=name)
        case {"$column": values}:
            return pd.Series(values)
        case {"$categorical": [codes, categories, ordered]}:
            return pd.Series(pd.Categorical.from_codes(codes, categories, ordered))
        case {"$labels": [codes, values]}:
            labels = [tuple(value) if isinstance(value, list) else value for value in values]
            return pd.Series([*labels, None], dtype=object).take(codes).reset_index(drop=True)
        case {"$time": [text, zone]}:
            return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)
        case {"$date": text}:
            return date.fromisoformat(text)
        case {"$decimal": text}:
            return Decimal(text)
        case {"$period": [ordinal, frequency]}:
            return pd.Period(ordinal=ordinal, freq=frequency)
        case {"$interval": [left, right, closed]}:
            return pd.Interval(left, right, closed)
    return item
