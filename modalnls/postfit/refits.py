"""Fits that keep another's tuning: of its kept terms, of one more, or of a nested model."""

from dataclasses import replace

import numpy as np

from modalnls._typing import Floats
from modalnls.core.fit import Fit
from modalnls.core.problem import Problem
from modalnls.estimators.procedure import Estimate, Procedure
from modalnls.inference.checks import nested_test
from modalnls.postfit.record import Record
from modalnls.postfit.reported import Reported
from modalnls.selection.scores import PartialScores


def refit(record: Record, restricted: Procedure) -> Estimate:
    """Fit the selected parameters, which are all that `restricted` has, without a penalty."""
    fit = record.fit
    first = tuple(_narrowed(stage, _kept_part(stage)) for stage in record.estimate.first)
    problem = restricted.problem.with_spread(fit.problem.spread, fit.problem.multiplier)
    problem = restricted.controlled(problem, first)
    if record.data.absorbed is not None:
        problem = replace(problem, g=_kept_part(fit).g)
    fit = record.estimator.polish(_narrowed(fit, problem))
    return Estimate(fit, np.zeros(len(fit.free), dtype=bool), first=first)


def _kept_part(fit: Fit) -> Problem:
    return replace(fit.problem, g=fit.problem.g.restricted(fit.free, len(fit.beta)))


def _narrowed(fit: Fit, problem: Problem) -> Fit:
    """Solve on a problem whose g has the selected parameters alone."""
    return replace(fit, problem=problem).solved(fit.beta[fit.free], np.arange(len(fit.free)))


def with_allowance_of(original: Record, refitted: Record) -> Record:
    """Give a refit the allowance for the terms that it no longer has."""
    before, after = original.covariance, refitted.covariance
    root = before.full_root[
        original.fit.free[after.estimated], before.root.shape[1] - before.added :
    ]
    return replace(refitted, covariance=after.widened(root, before.responsible))


def put_back(record: Record) -> tuple[list[str], Floats, Floats, Floats]:
    """Refit with each dropped term in turn: its parameters' names, values, errors and df."""
    fit, estimator, reported = record.fit, record.estimator, Reported.of(record)
    terms, table = record.procedure.terms_of(fit), np.full((3, len(reported.names)), np.nan)
    support = terms.within(fit.free)
    # A main effect comes last, so that its own refit replaces that of its interaction.
    for term in sorted(set(range(len(terms))) - support, key=lambda t: -len(terms.parents[t])):
        free = terms.free(terms.closed(support | {term}))
        if len(free) >= len(fit.used) or terms.columns[term][0] >= record.parameters.shown:
            continue
        wider = estimator.polish(fit.solved(fit.beta, free))
        if wider.solution.converged:
            found = record.sandwich(wider)
            estimate = replace(record.estimate, fit=wider)
            other = Reported.of(replace(record, estimate=estimate, covariance=found))
            values = record.parameters.values(wider.beta, reported.params)
            new = other.selected & ~reported.selected
            table[:, new] = np.array([values, other.errors, other.dfs])[:, new]
    values, errors, df = table[:, ~reported.selected]
    return np.array(reported.names, dtype=object)[~reported.selected].tolist(), values, errors, df


def standardized_path(record: Record, params: Floats) -> Floats:
    """Express coefficients as their effects on the fit, in the response's units."""
    fit, terms = record.fit, record.procedure.terms
    remaining = PartialScores.at(fit, terms, terms.free(frozenset()), fit.beta).remaining
    return params * np.sqrt(remaining / fit.weights.sum())


def compare(larger: Record, smaller: Record) -> tuple[float, float, float]:
    """Test a restricted fit under the larger one's loss, spread and rows: F and its df."""
    mine, theirs = larger.data, smaller.data
    if mine.instruments or theirs.instruments:
        raise ValueError("Fits with instruments have no common loss to compare. Use wald_test.")
    if not (np.array_equal(mine.y, theirs.y) and np.array_equal(mine.weights, theirs.weights)):  # type: ignore[arg-type]
        raise ValueError(
            "Both fits must use the same response, rows and weights, but have "
            f"{len(mine.y)} and {len(theirs.y)} rows that differ in these."
        )
    reported, fit, other = Reported.of(larger), larger.fit, smaller.fit
    reported.refuse_untestable(~reported.selected & ~np.isin(reported.names, smaller.layout.names))
    if list(mine.absorbed.levels if mine.absorbed else ()) != list(
        theirs.absorbed.levels if theirs.absorbed else ()
    ):
        raise ValueError("Both fits must absorb the same effects.")
    rows = replace(
        other.problem.rows,
        root_weights=fit.problem.rows.root_weights,
        counts=fit.problem.rows.counts,
    )
    problem = replace(other.problem, rows=rows).with_spread(
        fit.problem.spread, fit.problem.multiplier
    )
    nested = replace(fit, problem=problem)
    return nested_test(
        fit.solved(fit.beta, fit.free),
        larger.covariance.estimated,
        nested.solved(other.beta, other.free),
        smaller.covariance.estimated,
        larger.options.cov_type,
        larger.covariance.allowance,
    )
