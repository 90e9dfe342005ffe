"""The three kinds of formula: patsy's terms, arithmetic, and arithmetic with linear blocks."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from modalnls._typing import Floats, Mask
from modalnls.data.arrays import as_mapping
from modalnls.data.columns import dummy_levels, require_finite
from modalnls.data.dataset import Dataset, Term
from modalnls.data.formula.design import Design
from modalnls.data.formula.factor import Factor, Value
from modalnls.data.formula.scope import Scope
from modalnls.data.formula.syntax import cut_label_tests
from modalnls.data.rows import UserRows, read_weights
from modalnls.data.tables import as_pandas, as_table, detached, one_thread_at_a_time
from modalnls.exceptions import FormulaError, listing, unknown

#: The factors' values, by design and then by label.
Found = dict[str, dict[str, Value]]


@dataclass
class FormulaEncoder:
    """Builds X from a table: the plain columns, then each design's.

    A design's columns are named `prefix[column]`, or just `column` under the empty prefix. The
    designs in `groups` are a factor's dummies, named `prefix[level]`. Those in `tests` have one
    column, which takes the prefix as its name.
    """

    scope: Scope
    plain: dict[str, str] = field(default_factory=dict)
    designs: dict[str, Design] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    groups: Collection[str] = ()
    tests: Collection[str] = ()

    @property
    def variables(self) -> list[str]:
        """The source columns that X is built from."""
        names = [name for design in self.designs.values() for name in design.variables]
        return list(dict.fromkeys([*self.plain, *names]))

    @property
    def columns(self) -> list[str]:
        """The names of X's columns."""
        return [*self.plain, *(name for prefix in self.designs for name in self._names(prefix))]

    def _names(self, prefix: str) -> list[str]:
        design = self.designs[prefix]
        if prefix in self.groups:
            return [prefix + name.removeprefix(*design.factors) for name in design.columns]
        return [prefix if prefix in self.tests else _within(prefix, n) for n in design.columns]

    def span(self, prefix: str) -> slice:
        """The columns of X that a design fills."""
        first = len(self.plain)
        for name, design in self.designs.items():
            if name == prefix:
                break
            first += len(design.columns)
        return slice(first, first + len(self.designs[prefix].columns))

    def terms(self) -> list[Term]:
        """The terms of every design."""
        terms = []
        for prefix, design in self.designs.items():
            first = self.span(prefix).start
            for term in design.terms:
                name, aliases = _within(prefix, term.name), (term.name, *term.aliases)
                if prefix in self.groups:
                    name, aliases = _within(prefix, aliases[-1]), (term.name, prefix, aliases[-1])
                own = term._replace(
                    name=name,
                    positions=first + term.positions,
                    factors=frozenset(_within(prefix, factor) for factor in term.factors),
                    aliases=aliases,
                    made_of=frozenset(_within(prefix, factor) for factor in term.made_of),
                )
                terms.append(own)
        return terms

    def factors(self, variables: pd.DataFrame) -> dict[str, list[Any]]:
        """Return the levels of the variables that are factors, with the reference first."""
        orders: dict[str, list[Any]] = {}
        for design in self.designs.values():
            orders |= design.level_orders()
        found = {}
        for name in filter(self.scope.is_factor, self.variables):
            levels = pd.Categorical(variables[name]).remove_unused_categories().categories.tolist()
            order = orders.get(name, [])
            found[name] = order if set(order) >= set(levels) else levels
        return found

    def part(self, variable: str) -> tuple["FormulaEncoder", list[int]]:
        """Return the encoder of the columns that are built from a variable, and their places."""
        places = [j for j, name in enumerate(self.plain) if name == variable]
        part = FormulaEncoder(self.scope, {variable: self.plain[variable]} if places else {})
        for prefix, design in self.designs.items():
            part.designs[prefix], own = design.part(variable)
            places += [self.span(prefix).start + j for j in own]
        return part, places

    def learn(self, found: Found, drop_cols: Any) -> None:
        """Fix each design's columns, leaving out those named with or without their prefix."""
        given = [drop_cols] if isinstance(drop_cols, str) else drop_cols
        dropped = self.dropped = [] if given is None else list(map(str, given))
        known: dict[str, None] = {}
        for prefix, design in self.designs.items():
            opening = f"{prefix}["
            inner = [name[len(opening) : -1] for name in dropped if name.startswith(opening)]
            names = design.learn(found[prefix], {*dropped, *inner})
            known |= dict.fromkeys([*names, *(_within(prefix, name) for name in names)])
        if absent := [name for name in dropped if name not in known]:
            raise ValueError(unknown("column in drop_cols:", absent[0], known))

    def stack(self, values: pd.DataFrame, found: Found, rows: UserRows, kept: Any) -> Floats:
        """Join the plain columns and the designs' matrices for the `kept` values; check them."""
        n = len(rows.labels)
        parts = [values[alias].to_numpy()[kept, None] for alias in self.plain.values()]
        for prefix, design in self.designs.items():
            cells = {label: value.cells[kept] for label, value in found[prefix].items()}
            parts.append(design.matrix(cells, n, rows.describe))
        X = parts[0] if len(parts) == 1 else np.hstack([np.empty((n, 0)), *parts])
        require_finite(X, self.columns, rows.labels)
        return X

    @one_thread_at_a_time()
    def encode(self, data: Any) -> tuple[Floats, UserRows]:
        """Return X for the complete rows of `data`, and which those are."""
        data = as_pandas(data)
        if isinstance(data, pd.Series):
            data = data.to_frame() if data.name in self.variables else data.to_frame().T
        if not isinstance(data, pd.DataFrame | dict):
            raise TypeError(
                f"A formula model needs a table or dict with the columns "
                f"{listing(self.variables)}, not {type(data).__name__}."
            )
        table = as_table(as_mapping(data), "The new data")
        values, used = self.scope.new_values(table, self.variables)
        if not used.any():
            return np.zeros((0, len(self.columns))), UserRows(table.index, used, True, table)
        found = {
            prefix: {label: factor.new_value(values) for label, factor in design.factors.items()}
            for prefix, design in self.designs.items()
        }
        kept = np.ones(len(values), dtype=bool)
        for gaps in _gaps(found).values():
            kept &= ~gaps
        used[used] = kept.copy()
        rows = UserRows(table.index, used, True, table)
        return self.stack(values, found, rows, slice(None) if kept.all() else kept), rows


def _gaps(found: Found) -> dict[str, Any]:
    return {k: v.gaps for part in found.values() for k, v in part.items() if v.gaps.any()}


def _within(prefix: str, name: str) -> str:
    return f"{prefix}[{name}]" if prefix else name


def as_frame(data: Any) -> pd.DataFrame:
    """Return the formula's table, detached from later changes to the user's."""
    data = as_pandas(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = pd.DataFrame(data)
    if not isinstance(data, pd.DataFrame | dict):
        raise TypeError(f"data must be a table or a dict of columns, not {type(data).__name__}.")
    return detached(as_table(data, "data"))


def read_formula(
    left: str,
    encoder: FormulaEncoder,
    weights: Any,
    missing: str,
    drop_cols: Any,
    only: Mask | None = None,
) -> Dataset:
    """Drop the incomplete rows, and those outside `only`; then evaluate both sides on the rest."""
    scope, table = encoder.scope, encoder.scope.table
    response = Factor(left, scope, "any" if cut_label_tests(left)[1] else "number")
    every = UserRows.every(table.index, True, table)
    precision = read_weights(every, weights)
    gaps = scope.gaps()
    # A term can find more rows incomplete, and then the transforms learn again without those.
    for last in (False, True):
        rows = every.complete(gaps, precision, missing)
        rows = rows if only is None else replace(rows, used=rows.used & only)
        sources = scope.complete_sources(rows.used)
        values = scope.training_values(sources, len(rows.labels))
        outcome = response.learn(values)
        found = {prefix: design.evaluate(values) for prefix, design in encoder.designs.items()}
        if not (more := _gaps({**found, "~": {left: outcome}})):
            break
        for label, gap in more.items():
            if last:
                raise FormulaError(
                    f"{label!r} depends on the other rows, and is missing in "
                    f"{rows.describe(int(gap.argmax()))} once the incomplete ones are dropped. "
                    "Make it a column."
                )
            gaps[label] = np.zeros(len(table), dtype=bool)
            gaps[label][rows.used] = gap
    y = np.asarray(outcome.result)
    if y.shape != (len(values),) or y.dtype.kind not in "fiub":
        raise FormulaError(f"The left side, {left!r}, must give one number for each row.")
    y = y.astype(float)
    require_finite(y, [left], rows.labels)
    encoder.learn(found, drop_cols)
    X = encoder.stack(values, found, rows, slice(None))
    levels = dummy_levels(X[:, : len(encoder.plain)], list(encoder.plain))
    for prefix, design in encoder.designs.items():
        levels |= design.levels(found[prefix], X[:, encoder.span(prefix)])
        for label, factor in design.factors.items():
            factor.examine(values, found[prefix][label])
    variables = {name: sources[name].array for name in encoder.variables}
    scope.release()
    return Dataset(
        y,
        X,
        None if precision is None else precision[rows.used],
        left,
        encoder.columns,
        encoder.terms(),
        levels,
        rows,
        encoder,
        pd.DataFrame(variables, index=rows.labels),
        sources,
        weights_name=weights if isinstance(weights, str) else None,
    )
