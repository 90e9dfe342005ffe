"""The checked data of a model, and the link back to the user's rows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from modalnls._typing import Floats, Indices, Mask
from modalnls.data.columns import LARGEST, as_numbers, constant_columns, describe_row
from modalnls.data.factors import Factors, Interaction, Labels
from modalnls.data.tables import as_table, is_pandas
from modalnls.exceptions import IdentificationError, listing, unknown
from modalnls.functions.base import MeanFunction


@dataclass(frozen=True)
class UserRows:
    """The user's rows, and which of them are used.

    `labelled` says whether the input was a table or a column of one. Names are looked up among
    the columns of `table`, then the levels of `index`. `superset` has the rows from before any
    `subset`, which a survey's design needs.
    """

    index: pd.Index
    used: Mask
    labelled: bool
    table: pd.DataFrame | None = None
    superset: "UserRows | None" = None

    @staticmethod
    def every(index: pd.Index, labelled: bool, table: pd.DataFrame | None = None) -> "UserRows":
        """Return rows that are all in use."""
        return UserRows(index, np.ones(len(index), dtype=bool), labelled, table)

    @cached_property
    def labels(self) -> pd.Index:
        """The labels of the rows in use."""
        return self.index if self.used.all() else self.index[self.used]

    @property
    def known_index(self) -> pd.Index:
        """The labels of all the rows."""
        return self.index

    def describe(self, position: int) -> str:
        """Name the used row at this position."""
        return describe_row(self.index, int(np.flatnonzero(self.used)[position]))

    def listed(self, positions: Indices, most: int = 8) -> str:
        """Name the first few of these used rows, and count the rest."""
        return listing([*map(self.describe, positions[:most]), *positions[most:]], most)

    def has(self, name: str) -> bool:
        """Say whether a column, or a level of the index, has this name."""
        return self.table is not None and name in names_in(self.table)

    def refuse_gaps(self) -> None:
        """Refuse an unused row between used ones, which would break a whole series."""
        if len(used := np.flatnonzero(self.used)) and not self.used[used[0] : used[-1]].all():
            row = describe_row(self.index, int(used[0] + self.used[used[0] :].argmin()))
            raise ValueError(
                f"With whole_series=True the columns may have no gaps, but {row} is incomplete. "
                "Fill it in, or drop it yourself if g does not need it."
            )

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
            if (absent := ~self.labels.isin(column.index)).any():
                where = self.describe(int(absent.argmax()))
                raise ValueError(f"The index of {name} lacks {where}.")
            return column.reindex(self.labels)
        if len(column) == len(self.used):
            column = column[self.used]
        if len(column) != len(self.labels):
            raise ValueError(f"{name} has {len(column)} rows, but the data has {len(self.used)}.")
        return column.set_axis(self.labels)

    def complete(self, gaps: dict[str, Mask], weights: Floats | None, missing: str) -> "UserRows":
        """Use the complete rows with a weight above 0; `gaps` marks what each column lacks."""
        if missing not in ("raise", "drop"):
            raise ValueError(unknown("value for missing", missing, ["raise", "drop"]))
        if not len(self.index):
            raise ValueError("The data has no rows.")
        used = np.ones(len(self.index), dtype=bool) if weights is None else weights != 0
        if weights is not None:
            gaps = {**gaps, "weights": np.isnan(weights)}
        for name, gap in gaps.items():
            if gap.all():
                raise ValueError(f"Column {name!r} is missing (NaN) in every row.")
            if missing == "raise" and gap.any():
                raise ValueError(
                    f"Column {name!r} is missing (NaN) in {self.describe(int(gap.argmax()))}. "
                    'Pass missing="drop" to leave such rows out.'
                )
            used &= ~gap
        if not used.any():
            raise ValueError("No rows are left: each has a missing value or a weight of 0.")
        return replace(self, used=used)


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


def as_series(values: Any, name: str) -> pd.Series:
    """View a vector or a one-column table as a Series; it takes `name` if it has none."""
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype == float:
        return pd.Series(values, name=name, copy=False)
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


def read_labels(absorb: Any, rows: UserRows) -> Labels:
    """Read names such as "firm" or "industry:year", columns of labels, or a table of them."""
    if isinstance(absorb, Labels):
        return absorb
    several = isinstance(absorb, list | tuple) and (
        len(absorb) != len(rows.used) or np.ndim(absorb[0])
    )
    if several or isinstance(absorb, str):
        items: list[Any] = [absorb] if isinstance(absorb, str) else list(absorb)
    else:
        table = as_table(absorb, "absorb")
        items = [table.iloc[:, j] for j in range(table.shape[1])]
        if not is_pandas(absorb):
            items = [
                {item.name: item.to_numpy()} if isinstance(item.name, str) else item.to_numpy()
                for item in items
            ]
    if not items:
        raise ValueError("absorb names no factor.")
    columns: dict[str, pd.Series] = {}
    factors = []
    known = [] if rows.table is None else names_in(rows.table)
    for number, item in enumerate(items, 1):
        if isinstance(item, str | Interaction):
            names = (
                list(item)
                if isinstance(item, Interaction)
                else [item]
                if item in known
                else re.split(r"\s*[:^]\s*", item)
            )
            columns |= {name: rows.align(name, "absorb").rename(name) for name in names}
        else:
            column = rows.align(item, "absorb")
            own = isinstance(column.name, str) and column.name not in ("absorb", *columns)
            names = [str(column.name) if own else f"factor{number}"]
            columns[names[0]] = column.rename(names[0])
        factors.append(tuple(dict.fromkeys(names)))
    return Labels(columns, list(dict.fromkeys(factors)))


class Term(NamedTuple):
    """Columns of X, or parameters, that belong together, such as a factor's dummies."""

    name: str
    positions: Indices
    #: The factors that it multiplies, and the other names that users call it.
    factors: frozenset[str] = frozenset()
    aliases: tuple[str, ...] = ()
    #: For a lone factor: its levels, and the row of the design matrix for each.
    coding: tuple[tuple[Any, ...], Floats] | None = None
    #: The factors of the other terms, if it is a product or a power of them.
    made_of: frozenset[str] = frozenset()
    #: Whether it is `offset(...)`, whose coefficient is 1.
    offset: bool = False


class Instruments(NamedTuple):
    """X's endogenous columns, and the excluded instruments with their names."""

    endogenous: Indices
    Z: Floats
    names: list[str]


class Offset(NamedTuple):
    """The sum of `offset=` and the log of `exposure=`, and the column that each named, if any."""

    values: Floats
    columns: Mapping[str, str | None]


def read_offset(rows: UserRows, given: Mapping[str, Any]) -> Floats:
    """Return that sum for these rows, with NaN where a part is missing."""
    total = np.zeros(len(rows.labels))
    for keyword, argument in given.items():
        number = np.isscalar(argument) and not isinstance(argument, str)
        values = as_numbers(rows.align([argument] * len(total) if number else argument, keyword))
        if (bad := (np.abs(values) > LARGEST) | ((values <= 0) & (keyword == "exposure"))).any():
            kind, row = "positive" if keyword == "exposure" else "finite", int(bad.argmax())
            raise ValueError(
                f"{keyword} must be {kind}, but {rows.describe(row)} has {values[row]}."
            )
        total += np.log(values) if keyword == "exposure" else values
    return total


class WholeSeries(NamedTuple):
    """The X that g is called with, which has the rows with no response too, and the used rows."""

    X: Floats
    used: Indices


class NewRows(NamedTuple):
    """New rows, and their `absorb`, `offset` and `exposure` if given apart. None is for typical."""

    exog: Any
    given: Mapping[str, Any] | None


class Separation(NamedTuple):
    """What is fitted exactly only at infinity.

    Attributes
    ----------
    rows, kept : ndarray of bool
        The separated rows, and those left when any new singletons have gone too.
    infinite, held : ndarray
        The parameters that those rows leave undetermined, and the spare ones among them.
    move : ndarray
        A move of the parameters that takes the separated rows to their limits, and no others.
    effects : ndarray
        The move of any absorbed effects that goes with it.
    """

    rows: Mask
    kept: Mask
    infinite: Indices
    held: Indices
    move: Floats
    effects: Floats


class Encoder(Protocol):
    """Turns new data into X."""

    def encode(self, data: Any) -> tuple[Floats, UserRows]:
        """Return X for the complete rows of `data`, and which those are."""

    @property
    def variables(self) -> list[str]:
        """The source columns that X is built from."""

    def part(self, variable: str) -> tuple["Encoder", list[int]]:
        """Return the encoder of the columns that are built from a variable, and their places."""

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
    offset, series, absorbed : Offset, WholeSeries, Factors, or None
        When X is encoded, its columns are followed by the offset, by each row's place in the series
        (-1 for a new row), and by its places among the absorbed levels.
    absorbed_columns : tuple of int
        The columns, but for a constant, that those effects leave nothing of.
    sampling : bool
        Whether the weights were given as sampling weights.
    separated : ndarray of bool, or False
        Over all the rows given, those left out because they are fitted exactly at infinity.
    infinite : tuple of str
        The parameters that run off to fit them.
    separation_warning : str
        The text that names those rows and parameters.
    """

    y: Floats
    X: Floats
    weights: Floats | None
    response: str
    columns: list[str]
    terms: list[Term]
    levels: dict[str, Indices]
    rows: UserRows
    encoder: Encoder
    variables: pd.DataFrame
    sources: dict[str, pd.Series] = field(default_factory=dict)
    weights_name: str | None = None
    offset: Offset | None = None
    series: WholeSeries | None = None
    absorbed: Factors | None = None
    absorbed_columns: tuple[int, ...] = ()
    instruments: Instruments | None = None
    sampling: bool = False
    separated: Mask | bool = False
    infinite: tuple[str, ...] = ()
    separation_warning: str = ""

    @property
    def typical(self) -> Floats:
        """What follows X's columns in a new row with the mean offset, at an average level."""
        offset = [self.offset.values.mean()] if self.offset else []
        count = bool(self.series) + (len(self.absorbed.levels) if self.absorbed else 0)
        return np.array(offset + [-1.0] * count)

    @property
    def offsets(self) -> tuple[int, ...]:
        """The columns of the encoded X whose coefficient is 1."""
        own = [int(term.positions[0]) for term in self.terms if term.offset]
        return (*own, len(self.columns)) if self.offset else tuple(own)

    def without(self, separation: Separation) -> "Dataset":
        """Leave out the separated rows. The columns stay as they were built from all the rows."""
        kept, factors = separation.kept, self.absorbed and self.absorbed.subset(separation.kept)
        used, separated = np.zeros((2, len(self.rows.used)), dtype=bool)
        used[self.rows.used], separated[self.rows.used] = kept, separation.rows
        if factors:
            singletons = factors.dropped.get("singletons", 0) + int(
                (~kept & ~separation.rows).sum()
            )
            factors = replace(factors, dropped=factors.dropped | {"singletons": singletons})
        places = np.cumsum(kept) - 1
        return replace(
            self,
            y=self.y[kept],
            X=self.X[kept],
            weights=None if self.weights is None else self.weights[kept],
            levels={k: places[v[kept[v]]] for k, v in self.levels.items() if kept[v].any()},
            rows=replace(self.rows, used=used),
            variables=self.variables[kept],
            offset=self.offset and self.offset._replace(values=self.offset.values[kept]),
            series=self.series and self.series._replace(used=self.series.used[kept]),
            absorbed=factors,
            instruments=self.instruments and self.instruments._replace(Z=self.instruments.Z[kept]),
            separated=self.separated | separated,
        )

    def drawn_from(self, table: pd.DataFrame, sampling: bool) -> "Dataset":
        """Note the table that `subset` chose from, and whether the weights are sampling weights."""
        rows = replace(self.rows, superset=UserRows.every(table.index, True, table))
        return replace(self, rows=rows, sampling=sampling)

    def instrumented(self, endogenous: Indices, Z: Floats, names: list[str]) -> "Dataset":
        """Add instruments for these columns. A constant is no excluded instrument."""
        varies = np.flatnonzero(~constant_columns(Z))
        if not 0 < len(endogenous) <= len(varies):
            raise IdentificationError(
                f"Too few instruments: there are {len(varies)} for {len(endogenous)} "
                "endogenous columns."
            )
        return replace(
            self, instruments=Instruments(endogenous, Z[:, varies], [names[j] for j in varies])
        )

    def encode(self, exog: Any) -> tuple[Floats, UserRows]:
        """Return X for the complete rows of new data, or for the rows in use if None."""
        if exog is None:
            further = [self.offset and self.offset.values, self.series and self.series.used]
            further += list(self.absorbed.places) if self.absorbed else []
            own = [column for column in further if column is not None]
            rows = UserRows.every(self.rows.labels, self.rows.labelled)
            return np.column_stack([self.X, *own]) if own else self.X, rows
        exog, given = exog if isinstance(exog, NewRows) else (exog, {})
        X, rows = self.encoder.encode(exog)
        if self.series:
            rows.refuse_gaps()
        if not (self.offset or self.series or self.absorbed):
            return X, rows
        if given is None:
            return np.hstack([X, np.tile(self.typical, (len(X), 1))]), rows
        every = replace(rows, used=np.ones_like(rows.used))
        parts = [self._new_offset(every, given)] if self.offset else []
        parts += [np.full(len(rows.used), -1.0)] * bool(self.series)
        parts += [self._new_places(every, given.get("absorb"))] if self.absorbed else []
        more = np.column_stack(parts)
        used = rows.used & ~np.isnan(more).any(axis=1)
        return np.hstack([X[used[rows.used]], more[used]]), replace(rows, used=used)

    def _new_offset(self, rows: UserRows, given: Mapping[str, Any]) -> Floats:
        assert self.offset is not None
        for keyword, name in self.offset.columns.items():
            if keyword not in given and not (name and rows.has(name)):
                column = f"as the column {name!r} or " if name else ""
                raise ValueError(f"The new rows need their {keyword}, {column}in {keyword}=.")
        return read_offset(rows, {k: given.get(k, name) for k, name in self.offset.columns.items()})

    def _new_places(self, rows: UserRows, absorb: Any) -> Floats:
        assert self.absorbed is not None
        names = list(self.absorbed.labels.columns)
        if absorb is None:
            if not all(map(rows.has, names)):
                raise ValueError(
                    f"The new rows need their {listing(names)}, as columns or in absorb=."
                )
            return self.absorbed.place({name: rows.align(name, "absorb") for name in names})
        columns = read_labels(absorb, rows).columns
        if len(columns) != len(names):
            raise ValueError(f"absorb must hold the labels of {listing(names)}.")
        by_position = dict(zip(names, columns.values(), strict=True))
        return self.absorbed.place(columns if set(columns) == set(names) else by_position)

    def evaluate(self, g: MeanFunction, beta: Floats, exog: Any) -> Any:
        """Return g for each row of `exog`, with NaN for an incomplete one."""
        X, rows = self.encode(exog)
        values = np.full(len(rows.used), np.nan)
        with np.errstate(all="ignore"):
            values[rows.used] = g.value(X, beta)
        return pd.Series(values, rows.index) if rows.labelled else values

    def emptied(self) -> "Dataset":
        """Return the names and the encoder, with no rows."""
        rows = UserRows.every(pd.RangeIndex(0), self.rows.labelled)
        y, X, variables = np.zeros(0), np.zeros((0, self.X.shape[1])), pd.DataFrame()
        return replace(
            self,
            y=y,
            X=X,
            weights=None,
            levels={},
            rows=rows,
            variables=variables,
            sources={},
            separated=False,
            separation_warning="",
            instruments=self.instruments
            and self.instruments._replace(Z=self.instruments.Z[:0].copy()),
            offset=self.offset and self.offset._replace(values=y),
            series=self.series and WholeSeries(X, np.arange(0)),
            absorbed=self.absorbed and self.absorbed.emptied(),
        )
