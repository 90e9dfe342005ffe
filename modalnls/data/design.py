"""Design matrices from patsy, within limits that are checked before anything is built."""

from collections import OrderedDict
from collections.abc import Callable
from math import comb, prod
from typing import Any

import numpy as np
import pandas as pd
import patsy
from patsy.categorical import guess_categorical
from patsy.desc import Evaluator
from patsy.parse_formula import parse_formula

from modalnls._typing import Floats, Indices
from modalnls.data.dataset import ColumnGroup, dummy_levels
from modalnls.data.scope import Scope
from modalnls.exceptions import FormulaError

MAX_TERMS = 5_000
MAX_INTERACTION = 10
MAX_TERM_COLUMNS = 2_000
MAX_COLUMNS = 5_000
MAX_CELLS = 500_000_000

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


class _Factor(patsy.EvalFactor):
    """A factor that runs on aliases but shows the user's text, and can report what it yields."""

    def __init__(self, label: str, code: str, variables: list[str]) -> None:
        super().__init__(code)
        self.label, self.variables = label, variables
        self.report: Callable[[_Factor, Any], None] | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return _Factor, (self.label, self.code, self.variables)

    def name(self) -> str:
        return self.label

    def eval(self, memorize_state: Any, data: Any) -> Any:
        result = super().eval(memorize_state, data)
        if self.report is not None:
            self.report(self, result)
        return result


class Design:
    """The right side of a patsy formula.

    Attributes
    ----------
    variables : list of str
        The source columns that it uses.
    columns, groups
        As in `Dataset`; set by `learn`.
    """

    def __init__(self, text: str, scope: Scope, intercept: bool = True) -> None:
        self._scope = scope
        self._codes: dict[_Factor, tuple[Indices, Any]] = {}
        self._widths: dict[_Factor, int] = {}
        self._rows = 0
        with scope.evaluating():
            terms = [term for term in _BoundedEvaluator().expand(text) if intercept or term.factors]
        if not terms:
            raise FormulaError(f"{text!r} has no terms.")
        if (order := max(len(term.factors) for term in terms)) > MAX_INTERACTION:
            raise FormulaError(
                f"An interaction has {order} factors; the limit is {MAX_INTERACTION}."
            )
        originals = dict.fromkeys(factor for term in terms for factor in term.factors)
        factors = {
            factor: _Factor(factor.code, *scope.translate(factor.code)) for factor in originals
        }
        self._terms = list(
            dict.fromkeys(patsy.Term([factors[f] for f in t.factors]) for t in terms)
        )
        self.variables = list(dict.fromkeys(v for f in factors.values() for v in f.variables))

    def _measure(self, factor: _Factor, result: Any) -> None:
        """Count a factor's columns before patsy builds its contrasts, and check every term."""
        if factor in self._widths:
            return
        values = getattr(result, "data", result) if hasattr(result, "contrast") else result
        if np.shape(values)[:1] != (self._rows,):
            raise FormulaError(f"The term {factor.label!r} does not give one value for each row.")
        self._widths[factor] = prod(np.shape(values)[1:])
        if guess_categorical(result):
            self._codes[factor] = pd.factorize(np.asarray(values, dtype=object))
            self._widths[factor] = len(self._codes[factor][1])
        if self._widths[factor] == 1 and len(self._widths) > 1:
            return
        widths = [prod(self._widths.get(f, 1) for f in term.factors) for term in self._terms]
        if max(widths) > MAX_TERM_COLUMNS:
            name = self._terms[int(np.argmax(widths))].name()
            raise FormulaError(
                f"The term {name!r} expands to {max(widths)} columns; the limit is "
                f"{MAX_TERM_COLUMNS}."
            )
        if sum(widths) > MAX_COLUMNS or sum(widths) * self._rows > MAX_CELLS:
            raise FormulaError(
                f"The formula expands to {sum(widths)} columns on {self._rows} rows; the limits "
                f"are {MAX_COLUMNS} columns and {MAX_CELLS:,} cells."
            )

    def learn(self, values: pd.DataFrame) -> tuple[Floats, dict[str, Indices]]:
        """Fix the levels and transforms from these rows; return their matrix and each level's."""
        self._rows = len(values)
        for factor in (f for term in self._terms for f in term.factors):
            factor.report = self._measure
        with self._scope.evaluating():
            (self._info,) = patsy.design_matrix_builders(
                [self._terms], lambda: iter([values]), self._scope.environment, _KEEP_ALL
            )
        X = self.matrix(values)
        self.columns: list[str] = list(self._info.column_names)
        self.groups = [
            ColumnGroup(
                term.name(),
                range(span.start, span.stop),
                frozenset(factor.label for factor in term.factors),
                (":".join(name for factor in term.factors for name in factor.variables),),
                self._coding(term),
            )
            for term, span in self._info.term_slices.items()
            if span.stop > span.start
        ]
        levels = self._levels(X)
        with np.errstate(all="ignore"):
            self._unsteady = self._depends_on_other_rows(values, X)
        self._codes, self._widths = {}, {}
        for factor in (f for term in self._terms for f in term.factors):
            factor.report = None
        return X, levels

    def _coding(self, term: patsy.Term) -> tuple[tuple[Any, ...], Floats] | None:
        if len(term.factors) != 1 or (factor := term.factors[0]) not in self._codes:
            return None
        contrast = self._info.term_codings[term][0].contrast_matrices[factor]
        return self._info.factor_infos[factor].categories, contrast.matrix

    def level_orders(self) -> dict[str, list[Any]]:
        """Return the levels of each variable that is a term of its own, the reference first."""
        orders = {}
        for group in self.groups:
            if group.coding is not None:
                levels, matrix = group.coding
                first = int(np.argmax(~matrix.any(axis=1)))
                orders[group.aliases[0]] = [levels[first], *levels[:first], *levels[first + 1 :]]
        return orders

    def _depends_on_other_rows(self, values: pd.DataFrame, X: Floats) -> str | None:
        """Name a column, such as x - x.mean(), that new data would compute differently."""
        if all(factor.code.isidentifier() for factor in self._widths):
            return None
        rows = np.arange(len(X))[-2::-3][:7]
        try:
            part = self.matrix(values.iloc[rows].reset_index(drop=True))
        except FormulaError:
            return "A term"
        differs = (np.abs(part - X[rows]) > 1e-9 * np.abs(X[rows]).max(axis=0, initial=0)).any(
            axis=0
        )
        return repr(self.columns[int(differs.argmax())]) if np.any(differs) else None

    def new_matrix(self, values: pd.DataFrame) -> Floats:
        """Return the design matrix of rows other than the training data."""
        if self._unsteady is not None:
            raise FormulaError(
                f"{self._unsteady} depends on the other rows of the table, so it cannot be "
                "computed for new values. Use center() or standardize(), or make it a column."
            )
        return self.matrix(values)

    def __getstate__(self) -> dict[str, Any]:
        """patsy's objects refuse to be pickled, so keep what they are built from."""
        infos = self._info.factor_infos.values()
        codings = self._info.term_codings
        return {
            **self.__dict__,
            "_info": [
                (
                    i.factor,
                    i.type,
                    {k: vars(t) for k, t in i.state["transforms"].items()},
                    i.num_columns,
                    i.categories,
                )
                for i in infos
            ],
            "_terms": [
                (term.factors, [_plain_subterm(subterm) for subterm in subterms])
                for term, subterms in codings.items()
            ],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        infos, codings = {}, OrderedDict()
        for factor, kind, transforms, width, categories in state["_info"]:
            memory: dict[str, Any] = {}
            factor.memorize_passes_needed(memory, self._scope.environment)
            for key, transform in memory["transforms"].items():
                vars(transform).update(transforms[key])
            infos[factor] = patsy.FactorInfo(factor, kind, memory, width, categories)
        for factors, subterms in state["_terms"]:
            codings[patsy.Term(factors)] = [
                patsy.SubtermInfo(used, {f: patsy.ContrastMatrix(*c) for f, c in contrasts}, width)
                for used, contrasts, width in subterms
            ]
        self._terms, self._info = list(codings), patsy.DesignInfo(self.columns, infos, codings)

    def _levels(self, X: Floats) -> dict[str, Indices]:
        levels: dict[str, Indices] = {}
        others = np.ones(X.shape[1], dtype=bool)
        for term, span in self._info.term_slices.items():
            if len(term.factors) == 1 and term.factors[0] in self._codes:
                codes, labels = self._codes[term.factors[0]]
                rows = np.split(
                    np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes + 1))[:-1]
                )
                names = (f"{term.name()} = {label}" for label in labels)
                levels.update(zip(names, rows[1:], strict=True))
                others[span] = False
        if others.all():
            return dummy_levels(X, self.columns)
        return levels | dummy_levels(X[:, others], list(np.array(self.columns)[others]))

    def matrix(self, values: pd.DataFrame) -> Floats:
        """Return the design matrix of these rows."""
        if not len(values):
            return np.zeros((0, len(self._info.column_names)))
        with self._scope.evaluating():
            return np.asarray(patsy.build_design_matrices([self._info], values, _KEEP_ALL)[0])


def _plain_subterm(subterm: patsy.SubtermInfo) -> tuple[Any, ...]:
    contrasts = [(f, (c.matrix, c.column_suffixes)) for f, c in subterm.contrast_matrices.items()]
    return subterm.factors, contrasts, subterm.num_columns
