"""From the constructor's arguments to a mean function, its parameters and its terms."""

from dataclasses import replace
from typing import Any

import numpy as np

from modalnls._typing import Floats, Mask
from modalnls.core.algebra import RANK_TOLERANCE, collinear_columns
from modalnls.core.dummies import Dummies, Projection
from modalnls.core.fit import Fit
from modalnls.core.instruments.variables import InstrumentSet
from modalnls.core.problem import Problem
from modalnls.core.terms import Terms
from modalnls.data.columns import constant_columns
from modalnls.data.dataset import Dataset, WholeSeries
from modalnls.data.panel import with_series
from modalnls.data.parameters import Layout, by_name
from modalnls.estimators.base import Start
from modalnls.estimators.descent import search_rows
from modalnls.exceptions import IdentificationError, listing
from modalnls.functions.absorbed import Absorbed
from modalnls.functions.base import MeanFunction, Parameter, Restricted
from modalnls.functions.expression import Expression
from modalnls.functions.index import IndexFunction, linear
from modalnls.functions.user import nudge
from modalnls.postfit.arguments import flag

_PROOF_ROWS = 20_000


def mean_function(
    g: MeanFunction, start: Any, data: Dataset
) -> tuple[MeanFunction, list[Parameter]]:
    """Return a built-in with any offset, and its parameters under the names that `start` gives."""
    named, parameters = by_name(start, "start"), g.parameters(data.columns)
    if data.offsets:
        every = g.parameters(data.columns + ["offset"] * bool(data.offset))
        held = np.array([parameter.column in data.offsets for parameter in every])
        g = Restricted(g, np.flatnonzero(~held), held * 1.0)
        parameters = g.parameters(data.columns)
    if g.positive_inputs and data.X.min() <= 0:
        row, column = np.argwhere(data.X <= 0)[0]
        raise ValueError(
            f"{g.name} needs positive inputs, but {data.columns[column]!r} is "
            f"{data.X[row, column]:g} in {data.rows.describe(int(row))}."
        )
    if named and len(named) == len(parameters) and not any(p.name in named for p in parameters):
        parameters = [p._replace(name=name) for p, name in zip(parameters, named, strict=True)]
    return g, parameters


def with_whole_series(data: Dataset, g: Any, wanted: Any, exog: Any) -> Dataset:
    """Add the series if it is `wanted`. A file passes the one that it holds."""
    if isinstance(wanted, WholeSeries):
        return replace(data, series=wanted)
    if not flag(wanted, "whole_series"):
        return data
    if isinstance(g, MeanFunction):
        raise ValueError("whole_series=True is for a callable g. Write the model as a function.")
    if data.instruments:
        raise ValueError(
            "whole_series=True takes no instruments. Write the model in terms of each row alone, "
            "with its lags as columns."
        )
    return with_series(data, exog)


def check_offset(g: Any, data: Dataset) -> None:
    """Refuse an offset where g has no index to put it in."""
    blocks = g.linear_blocks() if isinstance(g, MeanFunction) else []
    if data.offset and isinstance(g, Expression) and blocks:
        raise ValueError("Write the offset in its block, as in exp({xb: x + offset(log(n))}).")
    if data.offsets and not blocks:
        raise ValueError(
            "An offset or exposure goes in a linear index, and this g has none. Make it a column, "
            "and write it into the function, as in 'y ~ n * a * x**b'."
        )
    if data.offset and "exposure" in data.offset.columns and g.additive:
        raise ValueError("exposure multiplies the mean, which needs g=expmodel. Or pass offset=.")


def absorbing(g: MeanFunction, data: Dataset) -> tuple[Absorbed, Dataset]:
    """Put the effects into g's index, and leave out the columns that they absorb."""
    assert isinstance(g, IndexFunction) and data.absorbed is not None
    factors = data.absorbed
    varying = np.setdiff1d(np.flatnonzero(~constant_columns(data.X)), data.offsets)
    # Some of the units are enough to prove full rank; only a failure needs them all.
    units = factors.places[np.argmax(factors.sizes)]
    for step in dict.fromkeys([len(units) // _PROOF_ROWS + 1, 1]):
        rows = np.flatnonzero(units % step == units[0] % step)
        dummies, within = Dummies(factors.places[:, rows], factors.sizes), data.X[rows] - data.X[0]
        before = np.einsum("ij,ij->j", within, within)
        within -= dummies.expand(Projection(dummies, np.ones(len(rows))).regress(within))
        after = np.einsum("ij,ij->j", within, within)
        columns = varying[(after > RANK_TOLERANCE**2 * before)[varying]]
        if len(columns) == len(varying) and not collinear_columns(within[:, columns]).any():
            break
    if len(varying) and not len(columns):
        raise IdentificationError(
            f"The effects of {listing(factors.levels)} absorb every column "
            f"({listing(map(repr, data.columns))}), so there is nothing to estimate."
        )
    if len(units) - factors.rank > len(columns):
        try:
            refuse_collinear(within[:, columns], [data.columns[j] for j in columns])
        except IdentificationError as error:
            raise IdentificationError(
                f"Given the effects of {listing(factors.levels)}: {error}"
            ) from None
    lost = tuple(np.setdiff1d(varying, columns).tolist())
    absorbed = Absorbed.of(g, columns, factors.sizes, factors.rank, data.offsets)
    return absorbed, replace(data, absorbed_columns=lost)


def endogenous(parameters: list[Parameter], data: Dataset) -> Mask:
    """Mark the endogenous columns' parameters, and refuse instruments that add nothing."""
    assert data.instruments is not None
    columns, (own, Z, names) = [p.column for p in parameters], data.instruments
    if lost := [data.columns[j] for j in own if data.absorbed and j not in columns]:
        raise IdentificationError(f"The absorbed effects leave nothing of {listing(lost)}.")
    rest = [j for j in columns if j is not None and j not in own]
    columns_used = [data.columns[j] for j in rest] + names
    both = replace(
        data, X=np.hstack([data.X[:, rest], Z]), columns=columns_used, terms=[], offset=None
    )
    if data.absorbed is None and len(Z) > len(both.columns):
        refuse_collinear(both.X, both.columns)
    elif data.absorbed and (gone := absorbing(linear, both)[1].absorbed_columns):
        names = [both.columns[j] for j in gone]
        raise IdentificationError(f"The absorbed effects leave nothing of {listing(names)}.")
    return np.array([j in own for j in columns])


@np.errstate(all="ignore")
def instrumented(problem: Problem, start: Start, data: Dataset, every: list[Parameter]) -> Problem:
    """Give a problem its instruments. `every` has the parameters from before any restriction."""
    assert data.instruments is not None
    g, (own, Z, _) = problem.g, data.instruments
    parameters = g.parameters(data.columns)[: start.size]
    owners = {p.column: j for j, p in enumerate(parameters)}
    indexed = g.split() is not None
    gone = {p.column for p in every} - set(owners)
    others = range(len(data.columns))
    exogenous = [j for j in others if j not in {*own, *gone} and (j in owners or not indexed)]
    if indexed:
        gradients = np.array([g.additive and p.column not in own for p in parameters], dtype=bool)
    else:
        # A derivative is exogenous if it stays as it is with the endogenous columns at either end.
        X, positions = problem.thinned(search_rows(0)).rows.columns(), np.arange(start.size)
        beta = problem.clip(nudge(X, start.guesses(problem, positions)[0], parameters))
        moved = np.stack([X, X])
        moved[:, :, own] = np.quantile(data.X[:, own], [0, 1], axis=0)[:, None]
        before, *after = (g.linearize(rows, beta, positions)[1] for rows in (X, *moved))
        change = np.abs(np.array(after) - before).max(axis=(0, 1))
        gradients = change < 1e-7 * np.abs(before).max(axis=0)
        constant = not constant_columns(data.X[:, exogenous]).any()
        count = len(exogenous) + constant + Z.shape[1] + np.delete(gradients, problem.fixed).sum()
        if count < (size := start.size - len(problem.fixed)):
            raise IdentificationError(
                f"Too few instruments: with the exogenous columns and a constant there are {count} "
                f"for {size} parameters. Add some, such as their squares."
            )
    places = np.array([exogenous, [owners.get(j, -1) for j in exogenous]], dtype=int)
    found = InstrumentSet(Z, own, places[0], places[1], gradients)
    return replace(problem, rows=replace(problem.rows, instruments=found))


def penalized_terms(
    layout: Layout, penalized: Mask, focus: Mask, limits: tuple[Floats, Floats] | None
) -> Terms:
    """Group the penalized parameters by term, and tie each interaction to its main effects."""
    parts = [(term, term.positions[penalized[term.positions]]) for term in layout.terms]
    parts = [(term, positions) for term, positions in parts if len(positions)]
    parents = tuple(
        tuple(k for k, (other, _) in enumerate(parts) if frozenset() < other.factors < term.factors)
        if len(term.factors) > 1
        else ()
        for term, _ in parts
    )
    excludes_zero = np.zeros_like(focus) if limits is None else (limits[0] > 0) | (limits[1] < 0)
    interactions = [term for term in layout.terms if len(term.factors) > 1]
    fixed = [term.factors for term in interactions if not penalized[term.positions].all()]
    required = frozenset(
        k
        for k, (term, positions) in enumerate(parts)
        if excludes_zero[positions].any() or any(frozenset() < term.factors < f for f in fixed)
    )
    names = tuple(term.name if len(p) > 1 else layout.names[p[0]] for term, p in parts)
    members, in_focus = tuple(p for _, p in parts), tuple(np.flatnonzero(focus).tolist())
    return Terms(len(layout.names), names, members, parents, required, in_focus)


def refuse_collinear(X: Floats, names: list[str]) -> None:
    """Refuse linear dependence among these columns."""
    # A few rows are enough to prove full rank; only a failure needs them all.
    few = X[:: len(X) // search_rows(X.shape[1]) + 1]
    if not collinear_columns(few).any():
        return
    if not (collinear := np.flatnonzero(collinear_columns(X))).size:
        return
    if empty := [repr(names[j]) for j in collinear if not X[:, j].any()]:
        raise IdentificationError(
            f"Column {listing(empty)} is 0 in every row that is used, so its coefficient is not "
            "identified. Remove it."
        )
    raise IdentificationError(
        f"The columns {listing((repr(names[j]) for j in collinear), 12)} are collinear, so their "
        "coefficients are not separately identified. Remove one, or centre a variable before "
        "taking its powers."
    )


def refuse_unused(g: MeanFunction, X: Floats, fit: Fit, names: list[str]) -> None:
    """Refuse parameters that leave g unchanged at any value."""
    beta, positions = fit.beta, np.arange(len(fit.beta))

    def idle(j: int) -> bool:
        trials = (np.where(positions == j, value, beta) for value in (0, 1e-6, 1, -1, 1e3))
        reference = g.value(X, beta)
        return all(np.array_equal(g.value(X, trial), reference, equal_nan=True) for trial in trials)

    flat = fit.free[fit.solution.expansion.gram.diagonal() == 0]
    if unused := [names[j] for j in flat if idle(j)]:
        raise IdentificationError(
            f"g does not use the parameter {listing(map(repr, unused))}: no value of it changes "
            "the fit. Remove it, or check the start."
        )
