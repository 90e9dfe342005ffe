"""Composite quantile regression: a smoothed loss for the search, and its weights."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import optimize, special

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.fit import Fit
from modalnls.core.losses import LossTerms, ResidualLoss
from modalnls.core.mstep import Shrinkage
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.rows import representative
from modalnls.core.solver import Solution, is_on_plateau, solve
from modalnls.estimators.base import Estimator, Stage, Start
from modalnls.estimators.modal.search import Search
from modalnls.estimators.modal.spread_choice import choose_spread
from modalnls.estimators.quantiles.vertex import CheckProblem
from modalnls.estimators.scale import OUTLIER_CUTOFF, robust_scale

# Silverman's rule, 0.9 n**(-1/5) standard deviations, as the scale of a logistic kernel.
_SMOOTHING = 0.5
# Optimal weights are second differences of the density, so they need a smoother estimate of it.
_OVERSMOOTHING = 2.0
# No level's weight is quite zero, so that each intercept is determined.
_LEAST_WEIGHT = 0.01
# So many rows can tie on a quantile by chance, in any rounded data.
_FEW_TIES = 6
# Beyond this many scales, the loss is nearly a straight line.
_LINEAR_BEYOND = 1.5


@dataclass(frozen=True, eq=False)
class CompositeLoss(ResidualLoss):
    """The sum over k of weights[k] * rho_k(r - offsets[k]), convolved with a logistic kernel.

    Attributes
    ----------
    shares : ndarray
        The offsets average to zero under these weights, which makes g the centre of the quantiles.
    unit : float
        The factor that brings mean psi' near 1, as in least squares.
    centre, scale : float
        The residuals' median and robust standard deviation.
    """

    quantiles: Floats
    weights: Floats
    offsets: Floats
    shares: Floats
    smoothing: float
    unit: float
    centre: float
    scale: float

    has_newton = True

    def at(self, residuals: Floats) -> LossTerms:
        gaps = (residuals[:, None] - self.offsets) * (1 / self.smoothing)
        tail = np.exp(-np.abs(gaps))
        near, weights = tail / (1 + tail), self.unit * self.weights
        step = self.quantiles - (gaps < 0)
        return LossTerms(
            (gaps * step + np.log1p(tail)) @ weights * self.smoothing,
            (step - np.where(gaps < 0, -near, near)) @ weights,
            1 / np.maximum(np.abs(residuals - self.centre) / (_LINEAR_BEYOND * self.scale), 1),
            (near * (1 - near)) @ weights / self.smoothing,
        )

    def influence(self, y: Floats, mean: Floats, precision: Floats) -> LossTerms:
        """The check loss and its scores, with a kernel estimate of their slope (Powell's)."""
        residuals = (y - mean) * precision
        gaps = residuals[:, None] - self.offsets
        # Rounding must not decide the side of a row that the fit passes through.
        below = np.where(np.abs(gaps) < 1e-7 * self.scale, 0.5, gaps < 0)
        rho = (gaps * (self.quantiles - (gaps < 0))) @ self.weights
        return self.at(residuals)._replace(
            rho=rho, psi=(self.quantiles - below) @ self.weights * self.unit
        )

    @property
    def literal_divisor(self) -> float:
        return self.unit


def composite_loss(fit: Fit) -> CompositeLoss:
    """Return a quantile fit's loss."""
    assert isinstance(fit.loss, CompositeLoss)
    return fit.loss


def additive_constant(fit: Fit) -> float:
    """Return the sum of the parameters that merely shift g."""
    few = fit.problem.rows.X[:: len(fit.problem) // 200 + 1]
    with np.errstate(all="ignore"):
        jacobian = fit.problem.g.linearize(few, fit.beta, fit.free)[1]
    return float(fit.beta[fit.free[(jacobian == 1).all(axis=0)]].sum())


def _density(residuals: Floats, points: Floats, smoothing: float) -> Floats:
    below = special.expit((points - residuals[:, None]) / smoothing)
    return np.maximum((below * (1 - below)).mean(axis=0), 1e-3 / len(residuals)) / smoothing


def optimal_weights(quantiles: Floats, density: Floats) -> Floats:
    """Minimise w' Gamma w / (w' f)**2 over w >= 0; without the constraint, w is Gamma^-1 f."""
    gamma = np.minimum.outer(quantiles, quantiles) - np.outer(quantiles, quantiles)
    root = np.linalg.cholesky(gamma)
    weights = optimize.nnls(root.T, np.linalg.solve(root, density / density.max()))[0]
    return np.maximum(weights / weights.mean(), _LEAST_WEIGHT)


@dataclass(frozen=True)
class CompositeQuantiles(Estimator):
    """The check loss at several quantiles, with common slopes.

    Attributes
    ----------
    weights : tuple of float, or None
        None asks for the optimal ones.
    adds_constant : bool
        Whether the model has appended a constant to g, for the intercepts to be centred on.
    """

    quantiles: tuple[float, ...]
    weights: tuple[float, ...] | None
    adds_constant: bool = False

    may_exclude = drawn_to_mass_point = True

    def pilot(self, problem: Problem, start: Start, free: Indices, stage: Stage) -> Fit:
        # The check loss resists outliers in y alone, so the modal search screens the columns.
        with_spread = partial(choose_spread, factors=None, forced=False)
        _, kept, anchor = Search.of(problem, start, len(free)).run(free, with_spread)
        return self._tune(problem, kept, problem.clip(anchor.beta), free, stage.tolerance)

    def retune(self, fit: Fit, start: Start, beta: Floats, free: Indices, stage: Stage) -> Fit:
        return self._tune(fit.problem, fit.kept, beta, free, stage.tolerance)

    def outliers(self, fit: Fit) -> Mask:
        return np.abs(fit.residuals - composite_loss(fit).centre) > OUTLIER_CUTOFF * fit.scale

    def facts(self, fit: Fit) -> list[tuple[str, float | str]]:
        return [("Quantile:", f"{self.quantiles[0]:g}")] if len(self.quantiles) == 1 else []

    def discreteness(self, fit: Fit) -> str | None:
        offsets, residuals = composite_loss(fit).offsets, fit.residuals[fit.kept]
        ties = sum(int((np.abs(residuals - q) < 1e-7 * fit.scale).sum()) for q in offsets)
        # A quantile's rank varies by about sqrt(n) / 2 rows; with more ties, it stays on one value.
        if (ties - len(fit.free)) / len(offsets) < max(0.5 * len(residuals) ** 0.5, _FEW_TIES):
            return None
        return (
            f"is discrete: {ties // len(offsets)} rows tie on each fitted quantile. The estimates "
            "jump between its values, so their standard errors and tests do not hold. Use "
            "PenalizedModalNLS or PenalizedNLS."
        )

    def _tune(
        self, whole: Problem, kept: Mask, beta: Floats, free: Indices, tolerance: float
    ) -> Fit:
        """Settle the fit under fixed weights first, so that the optimal ones cannot chase it."""
        problem = whole.subset(kept)
        weights = np.array(self.weights or [1.0] * len(self.quantiles))
        descend = partial(
            solve, free=free, tolerance=max(tolerance, 1e-6), max_iterations=200, warm=True
        )
        for _ in range(30):
            loss = self._loss(problem, beta, free, weights)
            solution = descend(Objective(problem, loss), beta)
            beta = solution.beta
            if not solution.iterations or not solution.converged:
                break
        if self.weights is None and len(weights) > 1:
            loss = self._loss(problem, beta, free, None)
            solution = descend(Objective(problem, loss), beta)
        return Fit(whole, kept, loss, free, solution, loss.scale)

    def _loss(
        self, problem: Problem, beta: Floats, free: Indices, weights: Floats | None
    ) -> CompositeLoss:
        quantiles, residuals = (
            np.array(self.quantiles),
            np.clip(problem.residuals(beta), -1e150, 1e150),
        )
        own, residuals = residuals, representative(residuals, problem.rows.counts)
        centre = float(np.median(residuals))
        scale = robust_scale(problem.rows, own - centre, len(free))
        smoothing = _SMOOTHING * scale * len(problem) ** -0.2
        points = np.quantile(residuals, quantiles)
        smooth = _density(residuals, points, _OVERSMOOTHING * smoothing)
        weights = optimal_weights(quantiles, smooth) if weights is None else weights
        weights = weights / weights.mean()
        shares = weights * smooth
        unit = 1 / float(shares.sum())
        if np.allclose(quantiles, 1 - quantiles[::-1]):
            # Symmetric errors then put g at their centre, whatever the weights' noise.
            shares = shares + shares[::-1]
        shares = shares / shares.sum()
        middle = float(shares @ points)
        return CompositeLoss(
            quantiles, weights, points - middle, shares, smoothing, unit, centre - middle, scale
        )

    def polish(self, fit: Fit, shrinkage: Shrinkage | None = None) -> Fit:
        if fit.problem.g.ridge is not None:
            # A linear program cannot hold a ridge, so the smoothed loss's solution stands.
            return fit
        loss = composite_loss(fit)
        # Where n times a level is whole, a range of intercepts ties; this picks its lower end.
        quantiles = loss.quantiles - 1e-4 * np.minimum(loss.quantiles, 1 / len(fit.used))
        problem = CheckProblem(
            fit.used,
            fit.free,
            quantiles,
            loss.unit * loss.weights,
            loss.shares,
            loss.scale,
            shrinkage,
        )
        beta, offsets, converged = problem.solve(fit.beta, loss.offsets)
        if converged and fit.problem.g.has_local_optima:
            converged = not is_on_plateau(
                fit.used, beta, fit.free[(beta[fit.free] != 0) | (shrinkage is None)]
            )
        if np.ptp(fit.used.precision) > 0:
            # Under weights g's constant cannot take up the offsets' centre, so holding that at zero
            # would displace the levels that count least.
            offsets = (
                np.quantile(fit.used.residuals(beta), loss.quantiles)
                if len(offsets) > 1
                else offsets
            )
        loss = replace(loss, offsets=offsets)
        expansion = Objective(fit.used, loss).expand(beta, fit.free)
        return replace(fit, loss=loss, solution=Solution(expansion, converged))
