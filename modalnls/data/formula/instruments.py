"""A formula with instruments, `y ~ x + [d ~ z1 + z2]`."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from modalnls._typing import Mask
from modalnls.data.columns import constant_columns
from modalnls.data.dataset import Dataset, Instruments
from modalnls.data.formula.design import Design
from modalnls.data.formula.encoder import FormulaEncoder, read_formula
from modalnls.data.formula.scope import Scope
from modalnls.exceptions import FormulaError, IdentificationError, listing

_PARTS = "endogenous", "instruments"


def read_instrumented(
    left: str,
    right: str,
    stage: tuple[str, str],
    scope: Scope,
    weights: Any,
    missing: str,
    drop_cols: Any,
    only: Mask | None,
) -> Dataset:
    """Read the terms in `right` and both sides of the first `stage`, on the same rows."""
    designs = {
        "": Design(right, scope),
        **{name: Design(text, scope) for name, text in zip(_PARTS, stage, strict=True)},
    }
    whole = FormulaEncoder(scope, designs=designs)
    data = read_formula(left, whole, weights, missing, drop_cols, only)
    encoder, constant = replace(whole, designs={"": designs[""]}), constant_columns(data.X)
    named = {term.name for term in designs["endogenous"].terms} - {"Intercept"}
    terms, span = encoder.terms(), whole.span("instruments")
    endogenous = np.sort(
        np.concatenate([[]] + [term.positions for term in terms if term.name in named])
    ).astype(int)
    Z, names = (
        data.X[:, span][:, ~constant[span]],
        np.array(designs["instruments"].columns)[~constant[span]],
    )
    variables = [set(_words(name)) & set(encoder.variables) for name in named]
    alone = set().union(*(found for found in variables if len(found) == 1))
    others = [term.name for term in terms if term.name not in named] + names.tolist()
    if stray := [name for name in others if alone & set(_words(name))]:
        raise FormulaError(
            f"{listing(stray)} depends on an endogenous variable, so it belongs to the left of the "
            "'~' in the brackets."
        )
    if not 0 < len(endogenous) <= Z.shape[1]:
        raise IdentificationError(
            f"Too few instruments: there are {Z.shape[1]} for {len(endogenous)} endogenous columns."
        )
    return replace(
        data,
        X=np.ascontiguousarray(data.X[:, whole.span("")]),
        columns=encoder.columns,
        terms=terms,
        encoder=encoder,
        variables=data.variables[encoder.variables],
        instruments=Instruments(endogenous, Z, names.tolist()),
    )


def _words(name: str) -> list[str]:
    return re.findall(r"\w+", name)
