"""The three kinds of formula: patsy's terms, arithmetic, and arithmetic with linear blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from modalnls._typing import Floats
from modalnls.data.arrays import as_mapping
from modalnls.data.dataset import (
    ColumnGroup,
    Dataset,
    Rows,
    as_table,
    dummy_levels,
    read_weights,
    require_finite,
    usable_rows,
)
from modalnls.data.design import Design
from modalnls.data.scope import Scope, is_reserved
from modalnls.data.syntax import normalize, rename
from modalnls.exceptions import FormulaError, listing
from modalnls.functions.base import Parameter
from modalnls.functions.expression import Block, Expression, Program


@dataclass
class FormulaEncoder:
    """Builds X from a table: the plain columns, then each design's.

    A design's columns are named `prefix[column]`, or just `column` under the empty prefix.
    """

    scope: Scope
    plain: dict[str, str] = field(default_factory=dict)
    designs: dict[str, Design] = field(default_factory=dict)

    @property
    def variables(self) -> list[str]:
        """The source columns that X is built from."""
        names = [name for design in self.designs.values() for name in design.variables]
        return list(dict.fromkeys([*self.plain, *names]))

    @property
    def columns(self) -> list[str]:
        """The names of X's columns."""
        names = [_within(p, name) for p, design in self.designs.items() for name in design.columns]
        return [*self.plain, *names]

    def span(self, prefix: str) -> slice:
        """The columns of X that a design fills."""
        first = len(self.plain)
        for name, design in self.designs.items():
            if name == prefix:
                break
            first += len(design.columns)
        return slice(first, first + len(self.designs[prefix].columns))

    def groups(self) -> list[ColumnGroup]:
        """The terms of every design."""
        groups = []
        for prefix, design in self.designs.items():
            shift = self.span(prefix).start
            for name, columns, factors, aliases, coding in design.groups:
                place = range(columns.start + shift, columns.stop + shift)
                within = frozenset(_within(prefix, factor) for factor in factors)
                groups.append(
                    ColumnGroup(_within(prefix, name), place, within, (name, *aliases), coding)
                )
        return groups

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

    def stack(self, values: pd.DataFrame, matrices: list[Floats], labels: pd.Index) -> Floats:
        """Join the plain columns and the designs' matrices, and check them."""
        parts = [*(values[alias].to_numpy()[:, None] for alias in self.plain.values()), *matrices]
        X = parts[0] if len(parts) == 1 else np.hstack([np.empty((len(values), 0)), *parts])
        require_finite(X, self.columns, labels)
        return X

    def encode(self, data: Any) -> tuple[Floats, Rows]:
        """Return X for the complete rows of `data`, and which those are."""
        if isinstance(data, pd.Series):
            data = data.to_frame() if data.name in self.variables else data.to_frame().T
        if not isinstance(data, pd.DataFrame | dict):
            raise TypeError(
                f"A formula model needs a DataFrame or dict with the columns "
                f"{listing(self.variables)}, not {type(data).__name__}."
            )
        table = as_table(as_mapping(data), "The new data")
        values, used = self.scope.new_values(table, self.variables)
        rows = Rows(table.index, used, True, table)
        matrices = [design.new_matrix(values) for design in self.designs.values()]
        return self.stack(values, matrices, rows.labels), rows


def _within(prefix: str, name: str) -> str:
    return f"{prefix}[{name}]" if prefix else name


def as_frame(data: Any) -> pd.DataFrame:
    """Return the formula's table, detached from later changes to the user's."""
    if isinstance(data, np.ndarray) and data.dtype.names:
        return pd.DataFrame(data)
    if not isinstance(data, pd.DataFrame | dict):
        raise TypeError(
            f"data must be a DataFrame or a dict of columns, not {type(data).__name__}."
        )
    return as_table(data, "data").copy(deep=False)


def read_formula(
    left: str, encoder: FormulaEncoder, table: pd.DataFrame, weights: Any, missing: str
) -> Dataset:
    """Drop the incomplete rows first, then evaluate both sides on the rest."""
    scope = encoder.scope
    response = scope.translate(left, "number")[0]
    precision = read_weights(
        Rows(table.index, np.ones(len(table), dtype=bool), True, table), weights
    )
    rows = Rows(
        table.index, usable_rows(table.index, scope.gaps(), precision, missing), True, table
    )
    sources = scope.complete_sources(rows.used)
    values = scope.training_values(sources, len(rows.labels))
    with scope.evaluating():
        y = np.asarray(scope.environment.eval(response, inner_namespace=dict(values.items())))
    if y.shape != (len(values),) or y.dtype.kind not in "fiub":
        raise FormulaError(f"The left side, {left!r}, must give one number for each row.")
    y = y.astype(float)
    require_finite(y, [left], rows.labels)
    learned = [design.learn(values) for design in encoder.designs.values()]
    X = encoder.stack(values, [matrix for matrix, _ in learned], rows.labels)
    levels = dummy_levels(X[:, : len(encoder.plain)], list(encoder.plain))
    for _, found in learned:
        levels |= found
    variables = {name: sources[name].array for name in encoder.variables}
    scope.release()
    return Dataset(
        y,
        X,
        None if precision is None else precision[rows.used],
        left,
        encoder.columns,
        encoder.groups(),
        levels,
        rows,
        encoder,
        pd.DataFrame(variables, index=rows.labels),
        sources,
    )


class Arithmetic:
    """The right side of a nonlinear formula, read before the data is."""

    def __init__(
        self, text: str, blocks: Mapping[str, str], start: Sequence[str], scope: Scope
    ) -> None:
        self.encoder = FormulaEncoder(scope)
        # Names such as "xb[x1]" in `start` belong to a block, and are checked with its columns.
        self._scalars = [name for name in start if name.partition("[")[0] not in blocks]
        known = [*map(normalize, self._scalars), *blocks]
        self._aliases: dict[str, str] = {}

        def substitute(name: str, quoted: bool, as_factor: bool) -> str | None:
            if name in known and name in scope:
                raise FormulaError(
                    f"{name!r} is both a column and a parameter or block. Rename one."
                )
            if name in scope:
                self.encoder.plain[name] = scope.alias(name, "number")
            elif name not in known:
                if is_reserved(name) and not quoted:
                    return None
                error = scope.unknown(name, text, tuple(known))
                raise FormulaError(f"{error} A parameter must be named in `start`.")
            return self._aliases.setdefault(name, f"_name_{len(self._aliases)}_")

        self._program = Program(rename(text, substitute))
        if unused := [name for name in known if self._aliases.get(name) not in self._program.names]:
            raise FormulaError(
                f"The formula never uses the parameter {listing(map(repr, unused))}."
            )
        if stray := set(self._program.names) - set(self._aliases.values()):
            raise scope.unknown(stray.pop(), text, tuple(known))
        self.encoder.designs = {name: Design(terms, scope) for name, terms in blocks.items()}

    def function(self) -> Expression:
        """Return the mean function, once the designs know their columns."""
        encoder, alias = self.encoder, self._aliases
        parameters = [Parameter(name) for name in self._scalars]
        blocks, columns = {}, encoder.columns
        for name in encoder.designs:
            span, first = encoder.span(name), len(parameters)
            parameters += [Parameter(columns[j], j) for j in range(span.start, span.stop)]
            blocks[alias[name]] = Block(span, slice(first, len(parameters)))
        return Expression(
            self._program,
            parameters,
            {alias[name]: j for j, name in enumerate(encoder.plain)},
            {alias[normalize(name)]: j for j, name in enumerate(self._scalars)},
            blocks,
        )
