"""Fits that keep another's tuning: of its kept terms, of more, or of a nested model."""

from dataclasses import replace

import numpy as np

from modalnls._typing import Floats
from modalnls.core.fit import Fit
from modalnls.core.losses import Squared
from modalnls.core.objective import Objective
from modalnls.core.solver import Solution, solve
from modalnls.estimators.base import Start
from modalnls.estimators.descent import descend
from modalnls.estimators.procedure import Estimate, Procedure
from modalnls.exceptions import listing
from modalnls.inference.checks import nested_test
from modalnls.postfit.allowance import with_dropped_terms
from modalnls.postfit.record import Record, full_covariance
from modalnls.postfit.reported import Reported
from modalnls.selection.scores import PartialScores


def unpenalized(record: Record) -> Record:
    """Fit the selected parameters without a penalty."""
    fit = record.estimator.polish(record.fit.solved(record.fit.beta, record.fit.free))
    estimate = Estimate(fit, np.zeros(len(fit.beta), dtype=bool))
    options = replace(record.options, penalty=None, alpha=None, start_params=None)
    procedure = replace(record.procedure, options=options)
    found = full_covariance(estimate, procedure)
    return replace(
        record,
        procedure=procedure,
        estimate=estimate,
        covariance=found,
        known_errors=None,
        controlled=None,
        controls=0,
        known_outliers=None,
        symmetric_bands=False,
        profiled=True,
    )


def narrowed(record: Record, restricted: Procedure) -> Estimate:
    """Restate an estimate in the selected parameters, which are all that `restricted` has."""
    fit, kept = record.fit, record.fit.selected
    problem = restricted.problem.with_spread(fit.problem.spread, fit.problem.multiplier)
    if record.data.absorbed is not None:
        problem = replace(problem, g=fit.problem.g.restricted(kept, len(fit.beta)))
    expansion = fit.solution.expansion._replace(beta=fit.beta[kept])
    solution = Solution(problem.subset(fit.kept), expansion, fit.solution.converged)
    fit = replace(fit, problem=problem, free=np.searchsorted(kept, fit.free), solution=solution)
    return Estimate(fit, np.zeros(len(kept), dtype=bool))


def with_every_term(record: Record) -> Record:
    """Refit with the dropped terms put back, as far as the rows allow.

    The tuning is taken as known: its noise would cost more than the fit, and barely moves a slope.
    """
    fit, dropped = with_dropped_terms(record.fit, record.procedure)
    fit = record.estimator.polish(fit.solved(fit.beta, np.union1d(fit.free, dropped)))
    return record.with_fit(fit, tuning_known=True)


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
        wider = estimator.reweighted(fit, record.procedure.start, free)
        wider = estimator.polish(wider.solved(wider.beta, free))
        if wider.solution.converged:
            other = Reported.of(record.with_fit(wider), reported.params)
            new = other.selected & ~reported.selected
            table[:, new] = np.array([other.params, other.errors, other.dfs])[:, new]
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
    lacking = ~reported.selected & ~np.isin(reported.names, smaller.layout.names)
    if names := listing(repr(reported.names[j]) for j in np.flatnonzero(lacking)):
        raise ValueError(
            f"{names} was dropped by selection. Use wald_test, or name it in focus=[...]."
        )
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
    nested = replace(fit, problem=problem).solved(other.beta, other.free)
    fit = fit.solved(fit.beta, fit.free)
    return nested_test(
        fit,
        larger.covariance.estimated,
        nested,
        smaller.covariance.estimated,
        larger.options.cov_type,
        larger.covariance.variance,
        _nearest(fit, nested.solution.fitted, larger.procedure.start),
    )


def _nearest(fit: Fit, target: Floats, start: Start) -> Solution:
    """Fit g to these values by least squares, on the rows that have weight."""
    used, weight = fit.used, fit.terms.weight
    problem = replace(used, rows=replace(used.rows, y=target)).with_spread(used.spread, weight)
    problem, beta = problem.subset(weight > 0), fit.beta
    if problem.g.has_local_optima:
        beta = descend(problem, Squared(), [beta, *start.guesses(problem, fit.free)], fit.free).beta
    return solve(Objective(problem, Squared()), beta, fit.free, tolerance=0.0)
