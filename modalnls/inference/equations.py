"""A fit's estimating equations, sum(psi_i J_i) = 0, from which every variance is computed.

They are held in an orthonormal basis of the weighted Jacobian, so that badly scaled or nearly
collinear parameters lose no more digits than they must.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import factorize
from modalnls.core.fit import Fit
from modalnls.core.losses import LossTerms
from modalnls.inference.absorbed import Absorption

#: A row with a leverage above this is fitted exactly, whatever its response.
FULL_LEVERAGE = 1 - 1e-7


class Block(NamedTuple):
    """The equations of q further estimates that the fit depends on, such as a first stage's.

    Attributes
    ----------
    scores : ndarray, shape (n, q)
        Each row's part of them.
    bread : ndarray, shape (q, q)
        Minus the derivative of their sum by those estimates.
    effect : ndarray, shape (k, q)
        Minus the derivative of the fit's summed scores, in its basis, by those estimates.
    """

    scores: Floats
    bread: Floats
    effect: Floats


@dataclass(frozen=True, eq=False)
class Equations:
    """Scores and bread for every row, with zeros for the rows that take no part.

    Attributes
    ----------
    basis : ndarray, shape (n, k)
        J @ to_parameters, whose columns are orthonormal under `weight`.
    psi, weight, curvature : ndarray, shape (n,)
        The loss's terms.
    ridge : ndarray, shape (k, k)
        What the mean function's ridge adds to the bread.
    collinear : ndarray of bool
        The parameters that take part in a linear dependence.
    classical_df : int
        The divisor of the classical variance.
    passed_on : ndarray, shape (n, k), or 0
        What each row adds to the scores through stacked blocks.
    absorption : Absorption or None
        The absorbed effects, which `basis` and `leverage` leave out.
    """

    basis: Floats
    psi: Floats
    weight: Floats
    curvature: Floats
    kept: Mask
    ridge: Floats
    to_parameters: Floats
    from_parameters: Floats
    collinear: Mask
    classical_df: int
    passed_on: Floats | float = 0.0
    absorption: Absorption | None = None

    @classmethod
    def of(cls, fit: Fit, free: Indices, terms: LossTerms | None = None) -> "Equations":
        """Linearize along the parameters at `free`, with the exact scores unless given others."""
        _, psi, weight, curvature = map(fit.padded, _exact_terms(fit) if terms is None else terms)
        jacobian, ridge = fit.problem.jacobian(fit.beta, free), fit.problem.g.ridge
        jacobian[~fit.kept] = 0.0
        ridge = np.zeros((0, len(free))) if ridge is None else ridge[:, free]
        out, back, collinear = factorize(jacobian, weight, ridge)
        df = len(fit.used) - len(back) * fit.loss.counts_parameters - fit.problem.g.absorbed_df
        basis, ridge = jacobian @ out, ridge @ out
        return cls(
            basis,
            psi,
            weight,
            curvature,
            fit.kept,
            ridge.T @ ridge,
            out,
            back,
            collinear,
            max(df, 1),
            absorption=Absorption.of(fit, weight),
        )

    @property
    def residual_df(self) -> int:
        """The rows, less the parameters and the absorbed effects."""
        n, k = self.basis.shape
        return max(n - k - (self.absorption.g.rank if self.absorption else 0), 1)

    @property
    def scores(self) -> Floats:
        """Each row's part of the equations."""
        return self.psi[:, None] * self.basis + self.passed_on

    @cached_property
    def bread(self) -> Floats:
        """Minus the derivative of the summed scores: n Xi."""
        bread = self.basis.T @ (self.curvature[:, None] * self.basis) + self.ridge
        return (
            bread
            if self.absorption is None
            else bread - self.absorption.taken(self.basis, self.curvature)
        )

    @cached_property
    def leverage(self) -> Floats:
        """The diagonal of the hat matrix of sqrt(w) J."""
        squares = np.einsum("ij,ij->i", self.basis, self.basis)
        return np.minimum(self.weight * np.where(self.weight > 0, squares, 0.0), 1.0)

    def stacked(self, block: Block) -> "Equations":
        """Count the noise of the block's estimates (Newey and McFadden 1994, section 6)."""
        passed = block.scores @ np.linalg.solve(block.bread.T, block.effect.T)
        return replace(self, passed_on=self.passed_on - passed)

    def along(self, columns: Floats, psi: Floats | None = None) -> "Equations":
        """Return the scores of other columns, as a score test needs them."""
        return replace(self, basis=columns, psi=self.psi if psi is None else psi, passed_on=0.0)

    def rescaled(self, factor: Floats | float) -> "Equations":
        """Multiply each row's scores."""
        passed_on = self.passed_on * np.reshape(factor, (-1, 1))
        return replace(self, psi=self.psi * factor, passed_on=passed_on)


def _exact_terms(fit: Fit) -> LossTerms:
    used, fitted = fit.used, fit.solution.fitted
    terms = fit.objective.influence(fitted)
    if fit.spread is None:
        return terms
    if fit.loss.has_variance:
        # The loss's own second derivative, as in statsmodels' GLM; without a link, its expectation.
        bend = used.rows.apply(lambda X: used.g.bend(X, fit.beta))
        pull = terms.psi * (2 * fit.spread.log_slope(fitted) - bend) / used.precision
        return terms._replace(curvature=terms.curvature + np.nan_to_num(pull, posinf=0, neginf=0))
    # The spread follows the fit, so under skewed errors it moves the scores too.
    drift = fit.spread.log_slope(fitted) / used.precision
    pull = (terms.curvature * fit.residuals[fit.kept] + terms.psi) * drift
    return terms._replace(curvature=terms.curvature + np.where(terms.weight > 0, pull, 0.0))
