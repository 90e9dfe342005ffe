"""Which rows take part: bringing back those that the start wrongly left out or rejected."""

from collections.abc import Sequence

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.losses import Modal, SmoothAbsolute, Squared
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import LOOSE, solve
from modalnls.estimators.modal.anchor import Anchor
from modalnls.estimators.screen import Suspects

# Distances are in standard deviations of the prediction error, so that a good row is not blamed
# for the fit's own uncertainty far out in X.
_RETURN_CUTOFF = 4.0
_CLUMP_CUTOFF = 2.0
_PULL_CUTOFF = 3.0
# Beyond this variance ratio a linear forecast of g means nothing.
_LARGEST_VARIANCE = 50.0
_REJECTED = 2.5
# Each factor has one reference level; more than a few lost levels without a parameter are not that.
_MOST_SHARED = 3


def prediction_errors(
    problem: Problem, kept: Mask, anchor: Anchor, free: Indices
) -> tuple[Floats, Floats, Floats]:
    """Return the residuals in scales, the same allowing for the fit's variance, and the weights."""
    assert anchor.scale is not None
    beta, residuals = anchor.beta, problem.residuals(anchor.beta) / anchor.scale
    weight = Modal(2.0).at(residuals).weight * kept
    variance, doubtful = np.zeros(len(weight)), np.abs(residuals) > _CLUMP_CUTOFF
    if doubtful.any():
        workspace = anchor.solution and anchor.solution.workspace
        unit = workspace.recall(free) if workspace else None
        information = weight @ problem.precision**2
        gram = problem.gram(beta, free, weight) if unit is None else unit * information
        variance[doubtful] = problem.subset(doubtful).prediction_variance(beta, free, gram)
    inflation = np.sqrt(1 + (1 - weight) * np.minimum(variance, _LARGEST_VARIANCE))
    return residuals, residuals / inflation, weight


def readmit(
    problem: Problem, kept: Mask, suspects: Suspects, anchor: Anchor, free: Indices
) -> tuple[Mask, Floats]:
    """Return the rows that the fit explains, and a start from which they will not be rejected.

    A suspect row is judged alone, unless it is in a clump that is off the fit as a whole: the
    clump's nearest rows would otherwise draw the fit to the rest.
    """
    residuals, errors, weight = prediction_errors(problem, kept, anchor, free)
    beta = anchor.beta
    welcome = ~suspects.rows | (np.abs(errors) < _RETURN_CUTOFF)
    for clump in suspects.clumps:
        if np.median(np.abs(errors[clump])) > _CLUMP_CUTOFF:
            welcome[clump] = False
    # The loss ignores a distant row, even if only the fit's uncertainty puts it there.
    ignored = welcome & (np.abs(errors) < _PULL_CUTOFF) & (np.abs(residuals) > _RETURN_CUTOFF)
    if ignored.any():
        weight[ignored] = 1.0
        pulled = problem.with_spread(
            problem.rows.root_weights / problem.precision / np.sqrt(weight)
        )
        pulled = pulled.subset(weight > 1e-6)
        beta = solve(
            Objective(pulled, Squared()), beta, free, tolerance=0.3, max_iterations=10
        ).beta
    return welcome, beta


def rescue_levels(
    problem: Problem,
    levels: Sequence[Indices],
    kept: Mask,
    beta: Floats,
    scale: float,
    free: Indices,
) -> Floats:
    """Refit where most rows of a factor level are rejected, so that a rare effect is not lost."""
    if not levels:
        return beta
    rejected = np.abs(problem.residuals(beta)) > _REJECTED * scale
    lost = [
        rows for level in levels if 2 * rejected[rows := level[kept[level]]].sum() >= len(rows) > 0
    ]
    if not lost:
        return beta
    used = problem.subset(kept)
    informed = _rows_informing(used, beta, free)
    shared = []
    for rows in lost:
        level = problem.subset(rows)
        # A level's own parameter may have drifted anywhere, so it starts afresh.
        fresh = np.where(np.isin(np.arange(len(beta)), free[informed == 0]), 0.0, beta)
        inside = _rows_informing(level, fresh, free)
        own = free[(inside > 0) & (inside >= informed)]
        if len(own):
            beta = _refit_level(level, beta, scale, own)
        else:
            shared.append(rows)
    for rows in shared[:_MOST_SHARED]:
        beta = _refit_with_others(problem, rows, kept, beta, scale, free)
    return beta


def _rows_informing(problem: Problem, beta: Floats, free: Indices) -> Indices:
    return np.sum([(J != 0).sum(axis=0) for _, J in problem.jacobians(beta, free)], axis=0)


def _refit_level(level: Problem, beta: Floats, scale: float, own: Indices) -> Floats:
    """Move the parameters that no other row depends on to the level's median, if that is better."""
    loss, fresh = Modal(2 * scale), beta.copy()
    fresh[own] = 0.0
    fresh = solve(
        Objective(level, SmoothAbsolute(scale)), fresh, own, tolerance=0.3, max_iterations=40
    ).beta
    trial = solve(Objective(level, loss), fresh, own, tolerance=0.1, max_iterations=20)
    return trial.beta if trial.loss < Objective(level, loss).value(beta) else beta


def _refit_with_others(
    problem: Problem, level: Indices, kept: Mask, beta: Floats, scale: float, free: Indices
) -> Floats:
    """Refit for a reference level, which has no parameter of its own.

    The new fit stands only if the other rows fit as well as before.
    """
    loss, residuals = Modal(2 * scale), problem.residuals(beta)
    others = kept & (np.abs(residuals) <= _REJECTED * scale)
    others[level] = False
    rows = others.copy()
    rows[level] = True
    trial = solve(
        Objective(problem.subset(rows), SmoothAbsolute(scale)),
        beta,
        free,
        tolerance=LOOSE,
        max_iterations=60,
    )
    moved = solve(
        Objective(problem.subset(kept), loss), trial.beta, free, tolerance=0.3, max_iterations=20
    ).beta
    rise = loss.at(problem.residuals(moved)).rho - loss.at(residuals).rho
    harmless = rise[others].sum() < (len(free) + 5) * scale**2
    return moved if rise[kept].sum() < 0 and harmless else beta
