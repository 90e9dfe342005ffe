"""A formula with instruments, `y ~ x + [d ~ z1 + z2]`."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from modalnls._typing import Mask
from modalnls.data.dataset import Dataset
from modalnls.data.formula.design import Design
from modalnls.data.formula.encoder import FormulaEncoder, read_formula
from modalnls.data.formula.syntax import Brackets
from modalnls.exceptions import FormulaError, listing

_ENDOGENOUS, _INSTRUMENTS = "the endogenous", "the instruments"


def read_with_instruments(
    left: str,
    encoder: FormulaEncoder,
    brackets: Brackets,
    weights: Any,
    missing: str,
    drop_cols: Any,
    only: Mask | None,
) -> Dataset:
    """Read the encoder's columns and both sides in the brackets, on the same rows."""
    sides = {
        _ENDOGENOUS: Design(brackets.endogenous, encoder.scope),
        _INSTRUMENTS: Design(brackets.instruments, encoder.scope),
    }
    whole = replace(encoder, designs=encoder.designs | sides)
    data = read_formula(left, whole, weights, missing, drop_cols, only)
    encoder = replace(whole, designs=encoder.designs)
    named, excluded = ([t.name for t in d.terms if t.name != "Intercept"] for d in sides.values())
    terms, others = encoder.terms(), excluded
    if brackets.among_terms:
        places = [j for term in terms if term.name in named for j in term.positions]
        others = [term.name for term in terms if term.name not in named] + excluded
        _refuse_both_sides(left, others[: len(others) - len(excluded)], named, excluded)
    else:
        variables = sides[_ENDOGENOUS].variables
        if unused := [name for name in variables if name not in encoder.variables]:
            raise FormulaError(f"{listing(unused)} is instrumented, but the model does not use it.")
        places = [j for name in variables for j in encoder.part(name)[1]]
    used = [set(_words(name)) & set(encoder.variables) for name in named]
    alone = set().union(*(found for found in used if len(found) == 1))
    if stray := [name for name in others if alone & set(_words(name))]:
        raise FormulaError(
            f"{listing(stray)} depends on an endogenous variable, so it belongs to the left of the "
            "'~' in the brackets."
        )
    own = replace(
        data,
        X=np.ascontiguousarray(data.X[:, : len(encoder.columns)]),
        columns=encoder.columns,
        terms=terms,
        encoder=encoder,
        variables=data.variables[encoder.variables],
    )
    Z = data.X[:, whole.span(_INSTRUMENTS)]
    return own.instrumented(np.unique(places).astype(int), Z, sides[_INSTRUMENTS].columns)


def _refuse_both_sides(
    left: str, outside: list[str], named: list[str], excluded: list[str]
) -> None:
    both = [name for name in named if name in excluded]
    sides = [" + ".join(name for name in side if name not in both) for side in (named, excluded)]
    if both and all(sides):
        exogenous = (name for name in outside + both if name != "Intercept")
        raise FormulaError(
            f"{listing(both)} is on both sides in the brackets. An exogenous term belongs outside "
            f"them: {left} ~ {' + '.join(exogenous)} + [{' ~ '.join(sides)}]"
        )


def _words(name: str) -> list[str]:
    return re.findall(r"\w+", name)
