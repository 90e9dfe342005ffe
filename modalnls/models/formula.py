"""From a formula and a table to a mean function and its data."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from modalnls._typing import Mask
from modalnls.data.dataset import Dataset
from modalnls.data.factors import Interaction
from modalnls.data.formula.arithmetic import Arithmetic
from modalnls.data.formula.design import Design
from modalnls.data.formula.encoder import FormulaEncoder, read_formula
from modalnls.data.formula.instruments import read_with_instruments
from modalnls.data.formula.scope import UNTYPED, Scope
from modalnls.data.formula.syntax import (
    Brackets,
    as_call,
    cut_blocks,
    split_absorbed,
    split_instruments,
)
from modalnls.data.parameters import by_name, read_fixed
from modalnls.exceptions import FormulaError, unknown
from modalnls.functions.catalogue import BUILT_INS
from modalnls.models.callables import takes_intercept

# The keywords that `from_formula` passes on, and others that people try.
_OPTIONS = ("jac", "bounds", "fixed", "penalized", "unpenalized", "focus")
_ADVICE = {
    "p0": "The starting values are start=.",
    "sigma": "Pass weights=1 / sigma**2.",
    **dict.fromkeys(["endogenous", "instruments"], "Write brackets: y ~ x + [d ~ z]."),
    **dict.fromkeys(
        ["penalty", "alpha", "cov_type", "cov_kwds", "variance"], "It belongs to fit()."
    ),
}


def refuse_unknown_keywords(options: Mapping[str, Any], method: Callable[..., Any]) -> None:
    """Name a keyword that neither the method nor the constructor takes."""
    for name in (name for name in options if name not in _OPTIONS):
        if name in _ADVICE:
            raise TypeError(f"Unknown keyword {name!r}. {_ADVICE[name]}")
        raise TypeError(
            unknown("keyword", name, [*_OPTIONS, *inspect.signature(method).parameters])
        )


def read_right_side(
    text: str, g: Any, has_start: bool, namespace: Mapping[str, Any]
) -> tuple[Any, str, dict[str, str], Brackets | None]:
    """Return g and its patsy terms; or for arithmetic, None, the expression and its blocks.

    Last come any instruments.
    """
    rest, brackets = split_instruments(text, among_terms=False)
    name, arguments = as_call(rest) or ("", [])
    built_in, own = BUILT_INS.get(name), namespace.get(name)
    if built_in and (g is None or g is built_in) and (own is built_in or not callable(own)):
        if not built_in.takes_intercept:
            # These arguments are values, so `K / firms` must not be read as patsy's nesting.
            arguments = [a if a.isidentifier() or as_call(a) else f"I({a})" for a in arguments]
        terms, inside = split_instruments(" + ".join(arguments))
        return built_in, terms, {}, inside or brackets
    expression, blocks = cut_blocks(rest) if g is None else ("", {})
    if g is None and (blocks or has_start):
        return None, expression, blocks, brackets
    terms, brackets = split_instruments(text)
    return BUILT_INS["linear"] if g is None else g, terms, {}, brackets


@dataclass
class FormulaReader:
    """Reads a formula's rows, perhaps more than once, as rows that cannot be used come to light.

    After `parse`, `g` is the mean function. For arithmetic it is None until the rows are read.
    """

    table: pd.DataFrame
    namespace: Mapping[str, Any]
    weights: Any
    missing: str
    drop_cols: Any

    def parse(self, left: str, right: str, g: Any, start: Any, fixed: Any, absorb: Any) -> Any:
        """Take the formula apart, and return the factors to absorb."""
        # In a formula from a file of version 1, a bar is a logical or.
        right, factors = (right, []) if UNTYPED in self.namespace else split_absorbed(right)
        if factors and absorb is not None:
            raise ValueError("Give the factors to absorb after the bar or in absorb=, not both.")
        self._left = left
        self.g, self._right, self._blocks, self._brackets = read_right_side(
            right, g, start is not None, self.namespace
        )
        self._names = None
        if self.g is None:
            if (named := by_name({} if start is None else start, "start")) is None:
                raise FormulaError(
                    "With a formula and no g, start must be a dict that names the parameters."
                )
            self._names = [*named, *read_fixed(fixed)]
        return [Interaction(names) for names in factors] or absorb

    def read(self, only: Mask | None) -> Dataset:
        """Read `only` some rows, or all."""
        scope = Scope(self.table, self.namespace)
        if self._names is None:
            design = Design(self._right, scope, takes_intercept(self.g))
            return self._read(FormulaEncoder(scope, designs={"": design}), only)
        arithmetic = Arithmetic(self._left, self._right, self._blocks, self._names, scope)
        data = self._read(arithmetic.encoder, only)
        self.g = arithmetic.function(data.X)
        return data

    def _read(self, encoder: FormulaEncoder, only: Mask | None) -> Dataset:
        options = self.weights, self.missing, self.drop_cols, only
        if self._brackets:
            return read_with_instruments(self._left, encoder, self._brackets, *options)
        return read_formula(self._left, encoder, *options)
