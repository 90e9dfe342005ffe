"""Data with two sets of columns: the index variables, and those with varying coefficients."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from modalnls._typing import Indices
from modalnls.data import arrays
from modalnls.data.dataset import Dataset
from modalnls.data.formula.design import Design
from modalnls.data.formula.encoder import FormulaEncoder, read_formula
from modalnls.data.formula.scope import Scope
from modalnls.data.formula.syntax import prepare, split_formula
from modalnls.data.tables import as_pandas, as_table, is_pandas


class Part(NamedTuple):
    """One set of columns: their places in X, and their names."""

    columns: Indices
    names: list[str]


class TwoParts(NamedTuple):
    """A dataset whose X holds both sets."""

    data: Dataset
    x: Part
    z: Part


def from_arrays(endog: Any, index: Any, varying: Any, weights: Any, missing: str) -> TwoParts:
    """Join the two tables. A column that is in both is stored once."""
    indexes = [part.index for part in (index, varying, endog) if is_pandas(part)]
    paired = is_pandas(index) and is_pandas(varying)
    index, varying = as_pandas(index), as_pandas(varying)
    indexes += [part.index for part in (index, varying, as_pandas(endog)) if is_pandas(part)]
    x = as_table(index, "index")
    z = as_table(np.ones(len(x)) if varying is None else varying, "varying")
    if len(x) != len(z):
        raise ValueError(f"index has {len(x)} rows, but varying has {len(z)}.")
    if paired and not x.index.equals(z.index):
        raise ValueError("The row labels of index and varying differ. Align them first.")
    if not (x.shape[1] and z.shape[1]):
        raise ValueError(f"{'varying' if x.shape[1] else 'index'} has no columns.")
    x_names = arrays.column_names(x, arrays.has_names(index))
    z_names = arrays.column_names(z, arrays.has_names(varying), "z")
    if not arrays.has_names(varying):
        z_names = arrays.default_names(arrays.numeric_matrix(z.dropna(), z_names), "z")
    columns = dict(zip(x_names, arrays.numeric_matrix(x, x_names).T, strict=True))
    for name, values in zip(z_names, arrays.numeric_matrix(z, z_names).T, strict=True):
        if not np.array_equal(columns.setdefault(name, values), values, equal_nan=True):
            raise ValueError(f"index and varying each have a column {name!r}, with other values.")
    labels = indexes[0] if indexes and len(indexes[0]) == len(x) else None
    data = arrays.read_arrays(endog, pd.DataFrame(columns, labels), weights, missing, "index")
    data = replace(data, rows=replace(data.rows, labelled=labels is not None))
    places = {name: j for j, name in enumerate(columns)}
    x_columns, z_columns = ([places[name] for name in names] for names in (x_names, z_names))
    return TwoParts(data, Part(np.array(x_columns), x_names), Part(np.array(z_columns), z_names))


def join_new(x: Part, z: Part, index: Any, varying: Any) -> Any:
    """Join new index and varying columns into one table for the dataset's encoder."""
    if varying is None and z.names == ["const"] and x.names[0] != "const":
        varying = np.ones((len(as_table(index, "index")), 1))
    if varying is None:
        raise ValueError("Predicting needs both index and varying.")
    columns: dict[str, Any] = {}
    labels = None
    for part, values in ((x, index), (z, varying)):
        matrix, rows = arrays.ColumnEncoder(part.names, False).encode(values)
        whole = np.full((len(rows.used), len(part.names)), np.nan)
        whole[rows.used] = matrix
        columns |= dict(zip(part.names, whole.T, strict=True))
        labels = rows.index if rows.labelled and labels is None else labels
    if len({len(column) for column in columns.values()}) > 1:
        raise ValueError("The new index and varying have different numbers of rows.")
    table = pd.DataFrame(columns, labels)
    return table.to_numpy() if labels is None else table


def from_formulas(
    formula: str, index: Any, scope: Scope, weights: Any, missing: str, drop_cols: Any
) -> TwoParts:
    """Read `y ~ z terms` and the index's terms. The index has no intercept."""
    left, right = split_formula(formula)
    if isinstance(index, list | tuple):
        index = " + ".join(name if str(name).isidentifier() else f"Q({name!r})" for name in index)
    designs = {"index": Design(prepare(index), scope), "": Design(right, scope)}
    encoder = FormulaEncoder(scope, designs=designs)
    dataset = read_formula(left, encoder, weights, missing, drop_cols)
    if dataset.offsets:
        raise ValueError("PenalizedSIVC takes no offset. Subtract it on the left: I(y - x) ~ ...")
    parts = []
    for prefix, design in designs.items():
        # The index keeps patsy's intercept while it is built, so that factors lose one level.
        kept = [j for j, name in enumerate(design.columns) if not prefix or name != "Intercept"]
        if not kept:
            raise ValueError("index has no variables.")
        names = [design.columns[j] for j in kept]
        parts.append(Part(encoder.span(prefix).start + np.array(kept), names))
    return TwoParts(dataset, *parts)
