"""A fit's estimating equations, sum(psi_i J_i) = 0, from which every variance is computed.

They are held in an orthonormal basis of the weighted Jacobian, so that badly scaled or nearly
collinear parameters lose no more digits than they must.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import factorize
from modalnls.core.deviance import Deviance
from modalnls.core.fit import Fit
from modalnls.core.losses import LossTerms
from modalnls.core.objective import Objective
from modalnls.inference.absorbed import Absorption

#: A row with a leverage above this is fitted exactly, whatever its response.
FULL_LEVERAGE = 1 - 1e-7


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
        What the mean function's ridge, or a penalty, adds to the bread.
    collinear : ndarray of bool
        The parameters that take part in a linear dependence.
    classical_df : int
        The divisor of the classical variance.
    passed_on : ndarray, shape (n, k), or 0
        What each row adds to the scores through other estimates.
    absorption : Absorption or None
        The absorbed effects, which `basis` and `leverage` leave out.
    taken : ndarray, shape (n, k), or 0
        What the effects still take from the basis, which is free of them under the weights but not
        under the curvature.
    unexplained : ndarray, shape (n, k), or 0
        With instruments, the basis is Jhat's, and this is the rest of J.
    multiplier : ndarray, shape (n,), or 1
        What the estimator has multiplied each row's terms by.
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
    taken: Floats | float = 0.0
    unexplained: Floats | float = 0.0
    multiplier: Floats | float = 1.0

    @classmethod
    def of(cls, fit: Fit, free: Indices, terms: LossTerms | None = None) -> "Equations":
        """Linearize along the parameters at `free`, with the exact scores unless given others."""
        _, psi, weight, curvature = map(fit.padded, _exact_terms(fit) if terms is None else terms)
        jacobian, ridge = fit.score_columns(free), fit.problem.g.ridge
        ridge = np.zeros((0, len(free))) if ridge is None else ridge[:, free]
        out, back, collinear = factorize(jacobian, weight, ridge)
        df = len(fit.used) - len(back) * fit.loss.counts_parameters - fit.problem.g.absorbed_df
        basis, ridge, absorption = (
            jacobian @ out,
            ridge @ out,
            Absorption.of(fit, weight, curvature),
        )
        # Jhat is free of the effects under the weights of their own moments.
        excess = curvature - weight if fit.moments else curvature
        taken = absorption.response(basis, excess) if absorption and not terms else 0.0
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
            absorption=absorption,
            taken=taken,
            unexplained=fit.padded(fit.moments.jacobian(free)) @ out - basis
            if fit.moments
            else 0.0,
            multiplier=1.0 if fit.problem.multiplier is None else fit.problem.multiplier,
        )

    @property
    def residual_df(self) -> int:
        """The rows, less the parameters and the absorbed effects."""
        n, k = self.basis.shape
        return max(n - k - (self.absorption.g.rank if self.absorption else 0), 1)

    @property
    def scores(self) -> Floats:
        """Each row's part of the equations."""
        scores = self.basis - self.taken
        scores *= self.psi[:, None]
        scores += self.passed_on
        return scores

    @cached_property
    def bread(self) -> Floats:
        """Minus the derivative of the summed scores: n Xi."""
        profiled = self.basis - self.taken
        return np.asarray(
            profiled.T @ (self.curvature[:, None] * (profiled + self.unexplained)) + self.ridge
        )

    @cached_property
    def leverage(self) -> Floats:
        """The diagonal of the hat matrix of sqrt(w) J."""
        squares = np.einsum("ij,ij->i", self.basis, self.basis)
        return np.minimum(self.weight * np.where(self.weight > 0, squares, 0.0), 1.0)

    def along(self, columns: Floats, psi: Floats | None = None) -> "Equations":
        """Return the scores of other columns, as a score test needs them."""
        return replace(
            self,
            basis=columns,
            psi=self.psi if psi is None else psi,
            passed_on=0.0,
            taken=0.0,
            unexplained=0.0,
        )

    def rescaled(self, factor: Floats | float) -> "Equations":
        """Multiply each row's scores."""
        passed_on = self.passed_on * np.reshape(factor, (-1, 1))
        return replace(self, psi=self.psi * factor, passed_on=passed_on)


def _exact_terms(fit: Fit) -> LossTerms:
    used, fitted = fit.used, fit.solution.fitted
    terms = Objective(used, fit.loss).influence(fitted)
    if not isinstance(fit.spread, Deviance):
        return terms
    # The loss's own second derivative, as in statsmodels' GLM; without a link, its expectation.
    bend = used.rows.apply(lambda X: used.g.bend(X, fit.beta))
    pull = terms.psi * (2 * fit.spread.log_slope(fitted) - bend) / used.precision
    return terms._replace(curvature=terms.curvature + np.nan_to_num(pull, posinf=0, neginf=0))
