"""The equations of the scale and the spread, stacked with the estimate's for the sandwich.

With Xi the bread at fixed bandwidths, minus the Jacobian of the whole system is

    Xi + A    E         A, E: how the estimate's scores follow log v, through the fit and gamma
    C         G         C, G: how gamma's scores follow the fit, and gamma

Under symmetric errors A, E and C vanish in the limit, which leaves Theorem 2. Under skew the
estimate depends on h, whose noise then counts (Croux, Dhaene and Hoorelbeke 2003).
"""

import numpy as np

from modalnls.core.algebra import factorize, solve_gram
from modalnls.core.fit import Fit
from modalnls.core.objective import inflation
from modalnls.estimators.modal.spread import Spread, score_weights
from modalnls.estimators.modal.system import spread_counts
from modalnls.estimators.scale import HUGE, chi
from modalnls.inference.equations import Block, Equations


def spread_block(fit: Fit, equations: Equations) -> Block:
    """Return the whole system, whose solution says how the rows' bandwidths move."""
    rows, spread, counts = fit.problem.rows, fit.spread, spread_counts(fit, fit.leverage)
    J = equations.basis - equations.taken
    F, ridge, places, drift = np.ones((1, len(rows))), np.zeros((1, 1)), np.arange(1), 0 * J
    if isinstance(spread, Spread):
        F = spread.features(rows.columns(), fit.fitted, rows.root_weights)
        F[1:] -= (F[1:] @ counts / counts.sum())[:, None]
        ridge, places = spread.ridge, spread.active
        # log v follows the fit. Whatever the features could mimic of that, gamma takes back.
        drift = J * (spread.log_slope(fit.fitted) / fit.problem.precision)[:, None]
        drift -= F.T @ solve_gram((F * counts) @ F.T, (F * counts) @ drift)
    residuals = np.clip(fit.residuals, -HUGE * fit.scale, HUGE * fit.scale)
    score, slope, _ = chi((residuals * inflation(fit.leverage) / fit.scale) ** 2)
    # Each row's part of E, G and C. gamma is taken in a basis in which all blocks are of one size.
    basis, bent = factorize(F.T, counts)[0].T, equations.curvature * residuals
    effect = basis @ (F * bent + score_weights(places, F, counts).T @ F * equations.psi) / fit.scale
    F = basis @ F
    by_spread = F * (counts * slope * fit.scale)
    by_fit = by_spread / np.where(residuals == 0, 1, residuals)
    absorbed = equations.absorption.response(by_fit.T) if equations.absorption else 0 * F.T
    upper = np.hstack([J.T * bent @ drift, (effect @ J).T])
    own = by_spread @ F.T / fit.scale + basis @ ridge @ basis.T - (effect @ absorbed).T
    bread = np.vstack([upper, np.hstack([by_fit @ J + by_spread @ drift, own])])
    bread[: len(upper), : len(upper)] += equations.bread
    # The scores' sum is the ridge's pull, which is no noise.
    scores = (F * score - (F @ (counts * score))[:, None] / counts.sum()) * (counts * fit.scale)
    scores = np.hstack([equations.scores, scores.T - equations.psi[:, None] * absorbed])
    return Block(scores, bread, upper)
