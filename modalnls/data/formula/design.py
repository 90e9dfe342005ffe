"""Design matrices from patsy, within limits that are checked before anything is built."""

from collections.abc import Callable, Collection
from copy import copy
from itertools import product
from math import comb, prod
from typing import Any

import numpy as np
import pandas as pd
import patsy
import patsy.builtins
from patsy.desc import Evaluator
from patsy.parse_formula import parse_formula

from modalnls._typing import Floats, Indices
from modalnls.data.columns import dummy_levels
from modalnls.data.dataset import Term
from modalnls.data.formula.factor import Factor, Value
from modalnls.data.formula.operations import MAX_CELLS, check_width
from modalnls.data.formula.scope import Scope
from modalnls.data.formula.syntax import polynomial_in
from modalnls.exceptions import FormulaError, listing

MAX_TERMS = 5_000
MAX_INTERACTION = 10
MAX_COLUMNS = 5_000

_KEEP_ALL = patsy.NAAction(NA_types=[])


class _BoundedEvaluator(Evaluator):
    """Expands terms from the leaves up: patsy's recursion fails on a few hundred of them."""

    def __init__(self) -> None:
        super().__init__()
        self._done: dict[int, Any] = {}

    def eval(self, tree: Any, require_evalexpr: bool = True) -> Any:
        return self._done[id(tree)]

    def expand(self, text: str) -> list[patsy.Term]:
        tree = parse_formula(text)
        if len(tree.args) != 1:
            raise FormulaError("A formula needs exactly one '~', as in 'y ~ x1 + x2'.")
        nodes, pending = [], [tree]
        while pending:
            nodes.append(node := pending.pop())
            pending.extend(node.args[:1] if node.type == "**" else node.args)
        for node in reversed(nodes):
            if self._count(node) > MAX_TERMS:
                raise FormulaError(
                    f"The formula expands to more than {MAX_TERMS} terms, the limit."
                )
            self._done[id(node)] = super().eval(node, require_evalexpr=node is not tree)
        return list(self._done[id(tree)].rhs_termlist)

    def _count(self, node: Any) -> int:
        sizes = [len(self._done[id(arg)].terms) for arg in node.args if id(arg) in self._done]
        if node.type == "**" and node.args[1].type in ("NUMBER", "ONE"):
            degree = int(min(float(node.args[1].token.extra), sizes[0]))
            return sum(comb(sizes[0], order + 1) for order in range(degree))
        return prod(sizes) if node.type in (":", "*") else sum(sizes)


#: One factor's part in a column of X: its label, which of its columns, and its contrast matrix.
_FactorColumn = tuple[str, int, Floats | None]


class Design:
    """The right side of a patsy formula.

    Attributes
    ----------
    factors : dict
        The factors of its terms, by label.
    columns, terms
        As in `Dataset`; set by `learn`.
    """

    def __init__(self, text: str, scope: Scope, intercept: bool = True) -> None:
        self._scope = scope
        with scope.evaluating():
            terms = [term for term in _BoundedEvaluator().expand(text) if intercept or term.factors]
        if not terms:
            raise FormulaError(f"{text!r} has no terms.")
        if (order := max(len(term.factors) for term in terms)) > MAX_INTERACTION:
            raise FormulaError(
                f"An interaction has {order} factors; the limit is {MAX_INTERACTION}."
            )
        # x and Q("x") are one factor, under the first spelling.
        by_code: dict[str, Factor] = {}
        # patsy is handed each factor's finished value, so that it runs none of the user's code.
        lookups = {}
        for original in dict.fromkeys(factor for term in terms for factor in term.factors):
            factor = Factor(original.code, scope)
            lookups[original] = patsy.LookupFactor(by_code.setdefault(factor.code, factor).label)
        self.factors = {factor.label: factor for factor in by_code.values()}
        renamed = (patsy.Term([lookups[factor] for factor in term.factors]) for term in terms)
        self._parsed = list(dict.fromkeys(renamed))

    @property
    def variables(self) -> list[str]:
        """The source columns that it uses."""
        return list(dict.fromkeys(v for f in self.factors.values() for v in f.variables))

    def evaluate(self, values: pd.DataFrame) -> dict[str, Value]:
        """Return each factor's value on the training rows, stopping as soon as a limit is met."""
        found, widths = {}, {}
        for label, factor in self.factors.items():
            found[label] = factor.learn(values)
            with self._scope.evaluating(label):
                widths[label] = _width(found[label])
            if widths[label] > 1 or len(widths) == 1:
                self._check_size(widths, len(values))
        return found

    def _check_size(self, known: dict[str, int], rows: int) -> None:
        widths = [prod(known.get(f.name(), 1) for f in term.factors) for term in self._parsed]
        check_width(self._parsed[widths.index(max(widths))].name(), max(widths), rows)
        if sum(widths) > MAX_COLUMNS or sum(widths) * rows > MAX_CELLS:
            raise FormulaError(
                f"The formula expands to {sum(widths)} columns on {rows} rows; the limits "
                f"are {MAX_COLUMNS} columns and {MAX_CELLS:,} cells. Absorb large factors after a "
                "bar: y ~ x | unit."
            )

    def learn(self, found: dict[str, Value], dropped: Collection[str]) -> list[str]:
        """Fix the levels and the columns, but for those `dropped`; return every column's name."""
        results = {label: _specimen(value) for label, value in found.items()}
        with self._scope.evaluating():
            (info,) = patsy.design_matrix_builders(
                [self._parsed], lambda: iter([results]), patsy.EvalEnvironment([]), _KEEP_ALL
            )
        # patsy's objects refuse to be pickled, so none is kept.
        self._parsed = []
        self.columns: list[str] = []
        self.terms: list[Term] = []
        self._products: list[tuple[_FactorColumn, ...]] = []
        used = []
        for term, span in info.term_slices.items():
            names = info.column_names[span]
            kept = [j for j, name in enumerate(names) if name not in dropped]
            if kept:
                self._add_term(info, term, names, kept)
            if kept or not names:
                used.append(term)
        if not used:
            raise FormulaError(f"drop_cols leaves no column of {listing(info.column_names)}.")
        self._trace_products()
        learnt = {f.name(): info.factor_infos[f] for term in used for f in term.factors}
        self.factors = {label: f for label, f in self.factors.items() if label in learnt}
        self._levels = {k: v.categories for k, v in learnt.items() if v.type == "categorical"}
        self._widths = {k: v.num_columns for k, v in learnt.items() if v.type == "numerical"}
        return list(info.column_names)

    def _add_term(self, info: Any, term: patsy.Term, names: list[str], kept: list[int]) -> None:
        labels, subterms = [factor.name() for factor in term.factors], info.term_codings[term]
        coding = None
        if len(labels) == 1 and self.factors[labels[0]].categorical:
            contrast = subterms[0].contrast_matrices[term.factors[0]].matrix
            coding = info.factor_infos[term.factors[0]].categories, contrast[:, kept]
        alias = ":".join(name for label in labels for name in self.factors[label].variables)
        positions = len(self.columns) + np.arange(len(kept))
        offset = any(self.factors[label].is_offset for label in labels)
        if offset and (len(labels) > 1 or len(names) > 1 or coding):
            raise FormulaError(f"An offset is one numeric column, which {term.name()!r} is not.")
        self.terms.append(
            Term(term.name(), positions, frozenset(labels), (alias,), coding, offset=offset)
        )
        products = [columns for subterm in subterms for columns in _products(info, subterm)]
        self._products += [products[j] for j in kept]
        self.columns += [names[j] for j in kept]

    def _trace_products(self) -> None:
        """Say of each term which lone factors it is a product or a power of, if it is."""
        lone = {label for term in self.terms if len(term.factors) == 1 for label in term.factors}
        labels = {self.factors[label].code: label for label in lone}
        for j, term in enumerate(self.terms):
            if len(term.factors) > 1 and term.factors <= lone:
                self.terms[j] = term._replace(made_of=term.factors)
            elif len(term.factors) == 1:
                codes = polynomial_in(self.factors[min(term.factors)].code, labels)
                self.terms[j] = term._replace(made_of=frozenset(map(labels.__getitem__, codes)))

    def level_orders(self) -> dict[str, list[Any]]:
        """Return the levels of each variable that is a term of its own, the reference first."""
        orders = {}
        for term in self.terms:
            if term.coding is not None:
                levels, matrix = term.coding
                first = int(np.argmax(~matrix.any(axis=1)))
                orders[term.aliases[0]] = [levels[first], *levels[:first], *levels[first + 1 :]]
        return orders

    def levels(self, found: dict[str, Value], X: Floats) -> dict[str, Indices]:
        """Return the rows of each factor level and dummy, given the training rows' matrix."""
        levels: dict[str, Indices] = {}
        others = np.ones(X.shape[1], dtype=bool)
        for term in self.terms:
            if term.coding is not None:
                codes, labels = pd.factorize(found[term.name].cells)
                ends = np.cumsum(np.bincount(codes + 1))
                rows = np.split(np.argsort(codes, kind="stable"), ends[:-1])
                names = (f"{term.name} = {label}" for label in labels)
                levels.update(zip(names, rows[1:], strict=True))
                others[term.positions] = False
        if others.all():
            return dummy_levels(X, self.columns)
        return levels | dummy_levels(X[:, others], list(np.array(self.columns)[others]))

    def part(self, variable: str) -> tuple["Design", list[int]]:
        """Return the design of the columns that are built from a variable, and their places."""
        users = {label for label, f in self.factors.items() if variable in f.variables}
        places = [
            j
            for term in self.terms
            if not users.isdisjoint(term.factors)
            for j in term.positions.tolist()
        ]
        part = copy(self)
        part.columns = [self.columns[j] for j in places]
        part._products = [self._products[j] for j in places]
        labels = dict.fromkeys(label for factors in part._products for label, _, _ in factors)
        part.factors = {label: self.factors[label] for label in labels}
        part._levels = {k: self._levels[k] for k in labels if k in self._levels}
        part._widths = {k: self._widths[k] for k in labels if k in self._widths}
        return part, places

    def matrix(self, cells: dict[str, Any], rows: int, describe: Callable[[int], str]) -> Floats:
        """Return the design matrix, given each factor's cells and a way to name a row."""
        values = {k: _coded(k, cells[k], levels, describe) for k, levels in self._levels.items()}
        for label, width in self._widths.items():
            if (found := prod(cells[label].shape[1:])) != width:
                raise FormulaError(f"{label!r} gives {found} columns, but was fitted with {width}.")
            values[label] = cells[label].reshape(rows, width)
        X = np.ones((rows, len(self.columns)))
        with np.errstate(all="ignore"):
            for column, factors in zip(X.T, self._products, strict=True):
                for label, j, contrast in factors:
                    value = values[label]
                    column *= value[:, j] if contrast is None else contrast[value, j]
        return X


def _width(value: Value) -> int:
    """Count a factor's columns before patsy builds its contrasts."""
    if isinstance(value.cells, np.ndarray):
        return prod(value.cells.shape[1:])
    if hasattr(value.result, "contrast") and value.result.levels is not None:
        return len(value.result.levels)
    return len(value.cells.categories)


def _specimen(value: Value) -> Any:
    """What patsy learns a factor's levels or width from. Of pandas' types it reads only one."""
    if isinstance(value.cells, np.ndarray):
        return value.cells
    box = patsy.builtins.C(value.result)
    if not isinstance(getattr(box.data, "dtype", None), np.dtype | pd.CategoricalDtype):
        box.data = np.fromiter(box.data, object)
    return box


def _coded(label: str, cells: Any, levels: tuple[Any, ...], describe: Callable[[int], str]) -> Any:
    """Return the position of each row's label among the levels, refusing one that is not there."""
    places = {None if pd.isna(level) is True else level: j for j, level in enumerate(levels)}
    codes = np.array([places.get(cell, -1) for cell in (*cells.categories, None)])[cells.codes]
    if (codes < 0).any():
        row = int(codes.argmin())
        raise FormulaError(
            f"{label!r} is {cells.tolist()[row]!r} in {describe(row)}, which is not among its "
            f"levels: {listing(map(repr, levels))}."
        )
    return codes


def _products(info: Any, subterm: patsy.SubtermInfo) -> list[tuple[_FactorColumn, ...]]:
    """List what each of a subterm's columns multiplies; the first factor changes fastest."""
    choices = []
    for factor in reversed(subterm.factors):
        contrast = getattr(subterm.contrast_matrices.get(factor), "matrix", None)
        width = info.factor_infos[factor].num_columns if contrast is None else contrast.shape[1]
        choices.append([(factor.name(), j, contrast) for j in range(width)])
    return [columns[::-1] for columns in product(*choices)]
