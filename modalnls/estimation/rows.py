"""Which rows take part: bringing back those that the start wrongly left out or rejected."""

from collections.abc import Sequence

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.estimation.losses import Modal, SmoothAbsolute, Squared
from modalnls.estimation.sample import Sample
from modalnls.estimation.screen import Suspects
from modalnls.estimation.solver import LOOSE, solve

# Distances are in standard deviations of the prediction error, so that a good row is not blamed
# for the fit's own uncertainty far out in X.
_RETURN_CUTOFF = 4.0
_CLUMP_CUTOFF = 2.0
_PULL_CUTOFF = 3.0
# Beyond this variance ratio a linear forecast of g means nothing.
_MOST_REACH = 50.0
_REJECTED = 2.5


def prediction_errors(
    sample: Sample, kept: Mask, beta: Floats, scale: float, free: Indices
) -> tuple[Floats, Floats, Floats]:
    """Return the residuals in scales, the same allowing for the fit's variance, and the weights."""
    residuals = sample.residuals(beta) / scale
    weight = Modal(2.0).terms(residuals).weight * kept
    reach, doubtful = np.zeros(len(weight)), np.abs(residuals) > _CLUMP_CUTOFF
    if doubtful.any():
        reach[doubtful] = np.minimum(sample.reach(beta, free, weight, doubtful), _MOST_REACH)
    return residuals, residuals / np.sqrt(1 + (1 - weight) * reach), weight


def readmit(
    sample: Sample, kept: Mask, suspects: Suspects, beta: Floats, scale: float, free: Indices
) -> tuple[Mask, Floats]:
    """Return the rows that the fit explains, and a start from which they will not be rejected.

    A suspect row is judged alone, unless it is in a clump that is off the fit as a whole: the
    clump's nearest rows would otherwise draw the fit to the rest.
    """
    residuals, errors, weight = prediction_errors(sample, kept, beta, scale, free)
    welcome = ~suspects.rows | (np.abs(errors) < _RETURN_CUTOFF)
    for clump in suspects.clumps:
        if np.median(np.abs(errors[clump])) > _CLUMP_CUTOFF:
            welcome[clump] = False
    # The loss ignores a distant row, even if only the fit's uncertainty puts it there.
    stranded = welcome & (np.abs(errors) < _PULL_CUTOFF) & (np.abs(residuals) > _RETURN_CUTOFF)
    if stranded.any():
        weight[stranded] = 1.0
        pulled = sample.reweighted(np.sqrt(weight)).subset(weight > 1e-6)
        beta = solve(pulled, Squared(), beta, free, tolerance=0.3, max_iterations=10).beta
    return welcome, beta


def rescue_levels(
    sample: Sample, levels: Sequence[Indices], kept: Mask, beta: Floats, scale: float, free: Indices
) -> Floats:
    """Refit where most rows of a factor level are rejected, so that a rare effect is not lost.

    The new fit stands only if the level's own parameter took up the difference, which shows in
    the other rows fitting as well as before.
    """
    loss = Modal(2 * scale)
    residuals = sample.residuals(beta)
    for level in levels:
        level = level[kept[level]]
        if not 2 * (np.abs(residuals[level]) > _REJECTED * scale).sum() >= len(level) > 0:
            continue
        others = kept & (np.abs(residuals) <= _REJECTED * scale)
        others[level] = False
        rows = others.copy()
        rows[level] = True
        # A parameter that these rows alone inform may have drifted anywhere, so it starts afresh.
        fresh = beta.copy()
        fresh[free[sample.gram(beta, free, others.astype(float)).diagonal() == 0]] = 0.0
        part = sample.subset(rows)
        trial = solve(part, SmoothAbsolute(scale), fresh, free, tolerance=LOOSE, max_iterations=60)
        moved = solve(sample.subset(kept), loss, trial.beta, free, tolerance=LOOSE).beta
        after = sample.residuals(moved)
        rise = loss.terms(after).rho - loss.terms(residuals).rho
        if rise[kept].sum() < 0 and rise[others].sum() < (len(free) + 5) * scale**2:
            beta, residuals = moved, after
    return beta
