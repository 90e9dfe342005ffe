"""Fits that keep another's tuning: of its selected parameters alone, or of a nested model."""

from dataclasses import replace

import numpy as np

from modalnls.estimators.procedure import Estimate, Procedure
from modalnls.inference.checks import nested_test
from modalnls.postfit.record import Record
from modalnls.postfit.reported import Reported


def refit(record: Record, restricted: Procedure) -> Estimate:
    """Fit the selected parameters, which are all that `restricted` has, without a penalty."""
    fit, every = record.fit, np.arange(len(record.fit.free))
    narrowed = replace(fit, problem=restricted.problem.with_spread(fit.problem.spread))
    fit = record.estimator.polish(narrowed.solved(fit.beta[fit.free], every))
    return Estimate(fit, np.zeros(len(every), dtype=bool))


def compare(larger: Record, smaller: Record) -> tuple[float, float, float]:
    """Test a restricted fit under the larger one's loss, spread and rows: F and its df."""
    mine, theirs = larger.data, smaller.data
    if not (np.array_equal(mine.y, theirs.y) and np.array_equal(mine.weights, theirs.weights)):  # type: ignore[arg-type]
        raise ValueError(
            "Both fits must use the same response, rows and weights, but have "
            f"{len(mine.y)} and {len(theirs.y)} rows that differ in these."
        )
    reported, fit, other = Reported.of(larger), larger.fit, smaller.fit
    reported.refuse_untestable(~reported.selected & ~np.isin(reported.names, smaller.layout.names))
    nested = replace(fit, problem=other.problem.with_spread(fit.problem.spread))
    return nested_test(
        fit.solved(fit.beta, fit.free),
        larger.covariance.estimated,
        nested.solved(other.beta, other.free),
        smaller.covariance.estimated,
        larger.options.cov_type,
    )
