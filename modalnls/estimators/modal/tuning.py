"""The noise that the estimated scale and spread pass on to the fit.

Under symmetric errors there is none. Under skew the fit's limit depends on the bandwidth, so the
scale's equations are stacked with its own (Croux, Dhaene and Hoorelbeke 2003).
"""

import numpy as np

from modalnls.core.algebra import factorize, finite
from modalnls.core.fit import Fit
from modalnls.core.rows import representative
from modalnls.estimators.modal.bandwidth import dependence
from modalnls.estimators.modal.spread import Spread
from modalnls.estimators.scale import informative, scale_influence
from modalnls.inference.equations import Block, Equations
from modalnls.inference.sandwich import inverse_bread


def scale_block(fit: Fit, equations: Equations, bandwidth: float) -> Block | None:
    """Return the equations of the log scale and of the spread's coefficients, if they matter."""
    slope, belief = dependence(
        representative(fit.residuals[fit.kept], fit.used.rows.counts), bandwidth
    )
    if not belief:
        return None
    counts, design = np.zeros(len(fit.kept)), np.ones((len(fit.kept), 1))
    counts[informative(fit.problem.rows)] = 1.0
    each = 1.0 if fit.problem.rows.counts is None else fit.problem.rows.counts
    counts *= fit.kept * each
    if isinstance(fit.spread, Spread):
        features = fit.spread.features(fit.spread.raw_of(fit.problem.rows, fit.fitted)).T
        design = np.hstack([design, features])
    design = finite(design) @ factorize(finite(design), counts)[0]
    z = np.clip(fit.residuals / fit.scale, -20, 20)
    scores, slopes = scale_influence(z * z)
    scores = counts * (scores - counts @ scores / counts.sum())
    effect = -belief * slope * (equations.basis.T * each) @ design
    # The scale is taken from the residuals, so the fit's own noise comes back through it.
    pull = counts @ np.divide(slopes, z, out=np.zeros(len(z)), where=z != 0) / counts.sum()
    feedback = pull / fit.scale * (design.T * each) @ equations.basis @ inverse_bread(equations)
    bread = np.eye(design.shape[1]) * (counts @ slopes / counts.sum()) - feedback @ effect
    if not np.linalg.eigvals(bread).real.min() > 0:
        return None
    return Block(scores[:, None] * design - equations.scores @ feedback.T, bread, effect)
