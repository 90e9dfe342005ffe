"""Composite quantile regression: a smoothed loss for the search, and its weights."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import optimize, special

from modalnls._typing import Floats, Indices
from modalnls.estimation.losses import Loss, LossTerms
from modalnls.estimation.methods import Method, Stage, Start, Tuned
from modalnls.estimation.mstep import Shrinkage
from modalnls.estimation.sample import Sample
from modalnls.estimation.scale import robust_scale
from modalnls.estimation.solver import solve
from modalnls.estimation.start import rough_start, search_rows
from modalnls.estimation.vertex import CheckProblem

# Silverman's rule, 0.9 n**(-1/5) standard deviations, as the scale of a logistic kernel.
_SMOOTHING = 0.5
# Optimal weights are second differences of the density, so they need a smoother estimate of it.
_OVERSMOOTHING = 2.0
# No level's weight is quite zero, so that each intercept is determined.
_LEAST_WEIGHT = 0.01
# Beyond this many scales, the loss is nearly a straight line.
_LINEAR_BEYOND = 1.5


@dataclass(frozen=True, eq=False)
class CompositeLoss(Loss):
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

    levels: Floats
    weights: Floats
    offsets: Floats
    shares: Floats
    smoothing: float
    unit: float
    centre: float
    scale: float

    has_newton = True

    def terms(self, residuals: Floats) -> LossTerms:
        gaps = (residuals[:, None] - self.offsets) * (1 / self.smoothing)
        tail = np.exp(-np.abs(gaps))
        near, weights = tail / (1 + tail), self.unit * self.weights
        step = self.levels - (gaps < 0)
        return LossTerms(
            (gaps * step + np.log1p(tail)) @ weights * self.smoothing,
            (step - np.where(gaps < 0, -near, near)) @ weights,
            1 / np.maximum(np.abs(residuals - self.centre) / (_LINEAR_BEYOND * self.scale), 1),
            (near * (1 - near)) @ weights / self.smoothing,
        )

    def centred(self, residuals: Floats) -> Floats:
        return residuals - self.centre

    def total(self, residuals: Floats) -> float:
        gaps = residuals[:, None] - self.offsets
        return float((gaps * (self.levels - (gaps < 0))).sum(axis=0) @ self.weights)

    def influence(self, residuals: Floats) -> LossTerms:
        """The exact scores, with a kernel estimate of their slope (Powell's sandwich)."""
        gaps = residuals[:, None] - self.offsets
        # Rounding must not decide the side of a row that the fit passes through.
        below = np.where(np.abs(gaps) < 1e-7 * self.scale, 0.5, gaps < 0)
        return self.terms(residuals)._replace(psi=(self.levels - below) @ self.weights * self.unit)

    @property
    def literal_divisor(self) -> float:
        return self.unit


def _density(residuals: Floats, points: Floats, smoothing: float) -> Floats:
    below = special.expit((points - residuals[:, None]) / smoothing)
    return np.maximum((below * (1 - below)).mean(axis=0), 1e-3 / len(residuals)) / smoothing


def optimal_weights(levels: Floats, density: Floats) -> Floats:
    """Minimise w' Gamma w / (w' f)**2 over w >= 0; without the constraint, w is Gamma^-1 f."""
    gamma = np.minimum.outer(levels, levels) - np.outer(levels, levels)
    root = np.linalg.cholesky(gamma)
    weights = optimize.nnls(root.T, np.linalg.solve(root, density / density.max()))[0]
    return np.maximum(weights / weights.mean(), _LEAST_WEIGHT)


@dataclass(frozen=True)
class CompositeQuantiles(Method):
    """The check loss at several levels, with common slopes.

    Attributes
    ----------
    weights : tuple of float, or None
        None asks for the optimal ones.
    adds_constant : bool
        Whether the model has appended a constant to g, for the intercepts to be centred on.
    """

    levels: tuple[float, ...]
    weights: tuple[float, ...] | None
    adds_constant: bool = False

    def pilot(self, sample: Sample, start: Start, free: Indices, size: int, stage: Stage) -> Tuned:
        beta = start.exact
        if beta is None:
            few = sample.thinned(search_rows(len(free)))
            beta = rough_start(few, start.guesses(few, free, size), free)
        return self._tune(sample, sample.clip(beta), free, stage.tolerance)

    def retune(
        self,
        sample: Sample,
        start: Start,
        previous: Tuned,
        beta: Floats,
        free: Indices,
        stage: Stage,
    ) -> Tuned:
        return self._tune(sample, beta, free, stage.tolerance)

    def _tune(self, sample: Sample, beta: Floats, free: Indices, tolerance: float) -> Tuned:
        """Settle the fit under fixed weights first, so that the optimal ones cannot chase it."""
        weights = np.array(self.weights or [1.0] * len(self.levels))
        descend = partial(
            solve, sample, free=free, tolerance=max(tolerance, 1e-6), max_iterations=200, warm=True
        )
        for _ in range(30):
            loss = self._loss(sample, beta, free, weights)
            solution = descend(loss, beta)
            beta = solution.beta
            if not solution.iterations or not solution.converged:
                break
        if self.weights is None and len(weights) > 1:
            loss = self._loss(sample, beta, free, None)
            solution = descend(loss, beta)
        return Tuned(sample, np.ones(len(sample), dtype=bool), loss, free, solution, loss.scale)

    def _loss(
        self, sample: Sample, beta: Floats, free: Indices, weights: Floats | None
    ) -> CompositeLoss:
        levels, residuals = np.array(self.levels), np.clip(sample.residuals(beta), -1e150, 1e150)
        centre = float(np.median(residuals))
        scale = robust_scale(sample, residuals - centre, len(free))
        smoothing = _SMOOTHING * scale * len(sample) ** -0.2
        points = np.quantile(residuals, levels)
        smooth = _density(residuals, points, _OVERSMOOTHING * smoothing)
        weights = optimal_weights(levels, smooth) if weights is None else weights
        weights = weights / weights.mean()
        shares = weights * smooth
        unit = 1 / float(shares.sum())
        if np.allclose(levels, 1 - levels[::-1]):
            # Symmetric errors then put g at their centre, whatever the weights' noise.
            shares = shares + shares[::-1]
        shares = shares / shares.sum()
        middle = float(shares @ points)
        return CompositeLoss(
            levels, weights, points - middle, shares, smoothing, unit, centre - middle, scale
        )

    def polish(self, fit: Tuned, shrinkage: Shrinkage | None = None) -> Tuned:
        if fit.sample.g.ridge is not None:
            # A linear program cannot hold a ridge, so the smoothed loss's solution stands.
            return fit
        loss = fit.loss
        assert isinstance(loss, CompositeLoss)
        # Where n times a level is whole, a range of intercepts ties; this picks its lower end.
        levels = loss.levels - 1e-4 * np.minimum(loss.levels, 1 / len(fit.sample))
        problem = CheckProblem(
            fit.sample,
            fit.free,
            levels,
            loss.unit * loss.weights,
            loss.shares,
            loss.scale,
            shrinkage,
        )
        beta, offsets, converged = problem.solve(fit.beta, loss.offsets)
        loss = replace(loss, offsets=offsets)
        expansion = fit.sample.expand(loss, beta, fit.free, False)
        return replace(
            fit, loss=loss, solution=fit.solution._replace(expansion=expansion, converged=converged)
        )
