"""Design matrices from patsy, within limits that are checked before anything is built."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from math import comb, prod
from typing import Any

import numpy as np
import pandas as pd
import patsy
import patsy.builtins
from patsy.desc import Evaluator
from patsy.parse_formula import parse_formula

from modalnls._typing import Floats, Indices
from modalnls.data.dataset import ColumnGroup, dummy_levels
from modalnls.data.formula.factor import Factor, Value
from modalnls.data.formula.operations import MAX_CELLS, check_width
from modalnls.data.formula.scope import Scope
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


class _Lookup(patsy.LookupFactor):
    """Hands patsy a factor's finished value, so that patsy runs none of the user's code."""

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return _Lookup, (self.name(),)


class Design:
    """The right side of a patsy formula.

    Attributes
    ----------
    factors : dict
        The factors of its terms, by label.
    columns, groups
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
        lookups = {}
        for original in dict.fromkeys(factor for term in terms for factor in term.factors):
            factor = Factor(original.code, scope)
            lookups[original] = _Lookup(by_code.setdefault(factor.code, factor).label)
        self.factors = {factor.label: factor for factor in by_code.values()}
        self._terms = list(
            dict.fromkeys(patsy.Term([lookups[f] for f in t.factors]) for t in terms)
        )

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
        widths = [prod(known.get(f.name(), 1) for f in term.factors) for term in self._terms]
        check_width(self._terms[widths.index(max(widths))].name(), max(widths), rows)
        if sum(widths) > MAX_COLUMNS or sum(widths) * rows > MAX_CELLS:
            raise FormulaError(
                f"The formula expands to {sum(widths)} columns on {rows} rows; the limits "
                f"are {MAX_COLUMNS} columns and {MAX_CELLS:,} cells."
            )

    def learn(self, found: dict[str, Value], dropped: Collection[str]) -> list[str]:
        """Fix the levels and the columns, but for those `dropped`; return every column's name."""
        results = {label: _specimen(value) for label, value in found.items()}
        with self._scope.evaluating():
            (info,) = patsy.design_matrix_builders(
                [self._terms], lambda: iter([results]), patsy.EvalEnvironment([]), _KEEP_ALL
            )
        names, spans = list(info.column_names), info.term_slices
        if emptied := [
            t for t, span in spans.items() if names[span] and {*names[span]} <= {*dropped}
        ]:
            if len(emptied) == len(spans):
                raise FormulaError(f"drop_cols leaves no column of {listing(names)}.")
            info = info.subset([term.name() for term in spans if term not in emptied])
            self.factors = {
                k: f for k, f in self.factors.items() if _Lookup(k) in info.factor_infos
            }
        self._info, self._terms = info, info.terms
        self._kept = np.array([name not in dropped for name in info.column_names])
        self.columns: list[str] = [name for name in info.column_names if name not in dropped]
        places = [0, *np.cumsum(self._kept).tolist()]
        self.groups = [
            ColumnGroup(
                term.name(),
                range(places[span.start], places[span.stop]),
                frozenset(f.name() for f in term.factors),
                (":".join(v for f in term.factors for v in self.factors[f.name()].variables),),
                self._coding(term, self._kept[span]),
            )
            for term, span in info.term_slices.items()
            if span.stop > span.start
        ]
        # patsy is given the levels' numbers from here on, which it need not look up row by row.
        self._levels = {}
        for factor, known in info.factor_infos.items():
            if known.type == "categorical":
                self._levels[factor.name()] = known.categories
                known.categories = tuple(range(len(known.categories)))
        return names

    def _coding(self, term: patsy.Term, kept: Any) -> tuple[tuple[Any, ...], Floats] | None:
        if (
            len(term.factors) != 1
            or not self.factors[(factor := term.factors[0]).name()].categorical
        ):
            return None
        contrast = self._info.term_codings[term][0].contrast_matrices[factor]
        return self._info.factor_infos[factor].categories, contrast.matrix[:, kept]

    def level_orders(self) -> dict[str, list[Any]]:
        """Return the levels of each variable that is a term of its own, the reference first."""
        orders = {}
        for group in self.groups:
            if group.coding is not None:
                levels, matrix = group.coding
                first = int(np.argmax(~matrix.any(axis=1)))
                orders[group.aliases[0]] = [levels[first], *levels[:first], *levels[first + 1 :]]
        return orders

    def __getstate__(self) -> dict[str, Any]:
        """patsy's objects refuse to be pickled, so keep what they are built from."""
        infos = self._info.factor_infos.values()
        return {
            **self.__dict__,
            "_info": (
                self._info.column_names,
                [(i.factor, i.type, {}, i.num_columns, i.categories) for i in infos],
            ),
            "_terms": [
                (term.factors, [_plain_subterm(subterm) for subterm in subterms])
                for term, subterms in self._info.term_codings.items()
            ],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        (names, factors), codings = state["_info"], OrderedDict()
        infos = {fields[0]: patsy.FactorInfo(*fields) for fields in factors}
        for factors, subterms in state["_terms"]:
            codings[patsy.Term(factors)] = [
                patsy.SubtermInfo(used, {f: patsy.ContrastMatrix(*c) for f, c in contrasts}, width)
                for used, contrasts, width in subterms
            ]
        self._terms, self._info = list(codings), patsy.DesignInfo(names, infos, codings)

    def levels(self, found: dict[str, Value], X: Floats) -> dict[str, Indices]:
        """Return the rows of each factor level and dummy, given the training rows' matrix."""
        levels: dict[str, Indices] = {}
        others = np.ones(X.shape[1], dtype=bool)
        for group in self.groups:
            if group.coding is not None:
                codes, labels = pd.factorize(found[group.name].cells)
                rows = np.split(
                    np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes + 1))[:-1]
                )
                names = (f"{group.name} = {label}" for label in labels)
                levels.update(zip(names, rows[1:], strict=True))
                others[group.columns] = False
        if others.all():
            return dummy_levels(X, self.columns)
        return levels | dummy_levels(X[:, others], list(np.array(self.columns)[others]))

    def matrix(self, cells: dict[str, Any], rows: int, describe: Callable[[int], str]) -> Floats:
        """Return the design matrix, given each factor's cells and a way to name a row."""
        if not (rows and self.factors):
            return np.ones((rows, len(self.columns)))
        data = cells | {k: _coded(k, cells[k], v, describe) for k, v in self._levels.items()}
        with self._scope.evaluating():
            X = np.asarray(patsy.build_design_matrices([self._info], data, _KEEP_ALL)[0])
        return X if self._kept.all() else X[:, self._kept]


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
    """Match labels to the levels here, because patsy drops a row that has none without a word."""
    places = {None if pd.isna(level) is True else level: j for j, level in enumerate(levels)}
    codes = np.array([places.get(cell, -1) for cell in (*cells.categories, None)])[cells.codes]
    if (codes < 0).any():
        row = int(codes.argmin())
        raise FormulaError(
            f"{label!r} is {cells.tolist()[row]!r} in {describe(row)}, which is not among its "
            f"levels: {listing(map(repr, levels))}."
        )
    return pd.Categorical.from_codes(codes, pd.RangeIndex(len(levels)))


def _plain_subterm(subterm: patsy.SubtermInfo) -> tuple[Any, ...]:
    contrasts = [(f, (c.matrix, c.column_suffixes)) for f, c in subterm.contrast_matrices.items()]
    return subterm.factors, contrasts, subterm.num_columns
