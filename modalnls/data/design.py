"""Design matrices from patsy, within limits that are checked before anything is built."""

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
    """A factor that runs on aliases but shows the user's text, and reports what it yields."""

    def __init__(
        self, original: patsy.EvalFactor, scope: Scope, report: Callable[..., None]
    ) -> None:
        code, self.variables = scope.translate(original.code)
        super().__init__(code, original.origin)
        self.label, self.report = original.code, report

    def name(self) -> str:
        return str(self.label)

    def eval(self, memorize_state: Any, data: Any) -> Any:
        result = super().eval(memorize_state, data)
        self.report(self, result)
        return result


class Design:
    """The right side of a patsy formula.

    Attributes
    ----------
    variables : list of str
        The source columns that it uses.
    columns, groups, levels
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
        factors = {factor: _Factor(factor, scope, self._measure) for factor in originals}
        self._terms = list(
            dict.fromkeys(patsy.Term([factors[f] for f in t.factors]) for t in terms)
        )
        self.variables = list(dict.fromkeys(v for f in factors.values() for v in f.variables))
        self.stateful = False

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

    def learn(self, values: pd.DataFrame) -> Floats:
        """Fix the levels and transforms from the training rows, and return their matrix."""
        self._rows = len(values)
        with self._scope.evaluating():
            (self._info,) = patsy.design_matrix_builders(
                [self._terms], lambda: iter([values]), self._scope.environment, _KEEP_ALL
            )
        X = self.matrix(values)
        self.columns: list[str] = list(self._info.column_names)
        self.stateful = any(info.state["transforms"] for info in self._info.factor_infos.values())
        self.groups = [
            ColumnGroup(
                term.name(),
                range(span.start, span.stop),
                frozenset(factor.label for factor in term.factors),
                (":".join(name for factor in term.factors for name in factor.variables),),
            )
            for term, span in self._info.term_slices.items()
            if span.stop > span.start
        ]
        self.levels = self._levels(X)
        self._codes = {}
        return X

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
