"""A start that outliers cannot mislead."""

from collections.abc import Iterator, Sequence

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.core.algebra import median
from modalnls.core.losses import Modal, SmoothAbsolute, Squared
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import solve
from modalnls.estimators.descent import UndefinedError, descend
from modalnls.estimators.scale import S_BANDWIDTH, m_scale

_SEED = 20140701
# Fits through a few rows each are cheap and likely to be clean only with few parameters.
# Halves fail sooner on few rows, so a few more parameters are allowed there.
_ELEMENTAL_PARAMETERS, _ELEMENTAL_SUBSETS, _ELEMENTAL_ROWS = (5, 8), 20, 200
_ROUGH = 1.0


def rough_start(problem: Problem, guesses: Sequence[Floats], free: Indices) -> Floats:
    """Return the least-absolute-error fit, of those from the guesses, with the least M-scale."""
    bases = list(_bases(problem, guesses, free))
    if not bases:
        raise UndefinedError
    scales = np.array([m_scale(problem.rows, problem.residuals(beta), len(free)) for beta in bases])
    # Among fits that are as good as each other, the first is the one nearest the user's start.
    return bases[int(np.argmax(scales <= 1.01 * scales.min()))]


def robust_start(problem: Problem, base: Floats, free: Indices) -> Floats:
    """Return the candidate with the smallest M-scale, refined towards the S-estimate.

    The modal objective itself is no guide: its best optimum may be the one through the outliers.
    """
    candidates = [base]
    if len(problem) >= 4 * len(free):
        candidates += [
            least_absolute(problem.subset(half), base, free, 3) for half in _halves(problem)
        ]
    if len(free) <= _ELEMENTAL_PARAMETERS[len(problem) < 50] and len(problem) > 2 * len(free) + 2:
        candidates += _elemental(problem, base, free)
    ranked = [
        (m_scale(problem.rows, problem.residuals(beta), len(free)), beta) for beta in candidates
    ]
    ranked.sort(key=lambda pair: pair[0])
    ranked = [_concentrate(problem, beta, scale, free) for scale, beta in ranked[:2]]
    scale, beta = min(ranked, key=lambda pair: pair[0])
    return _concentrate(problem, beta, scale, free)[1]


def _bases(problem: Problem, guesses: Sequence[Floats], free: Indices) -> Iterator[Floats]:
    """Yield least-absolute-error fits to all rows."""
    usable = [
        guess for guess in guesses if np.isfinite(problem.residuals(problem.clip(guess))).all()
    ]
    if usable and not problem.g.has_local_optima:
        yield from (least_absolute(problem, problem.clip(guess), free, 8) for guess in usable)
        return
    squares = descend(problem, Squared(), guesses, free)
    if np.isfinite(squares.loss):
        yield squares.beta
        yield least_absolute(problem, squares.beta, free, 8)
        # Outliers can drag least squares into another basin, so the guesses are tried afresh.
        width = 0.1 * median(np.abs(problem.rows.y - median(problem.rows.y)) * problem.precision)
        loss = SmoothAbsolute(max(width, problem.rows.resolution))
        yield least_absolute(problem, descend(problem, loss, guesses, free, 100).beta, free, 8)


def least_absolute(problem: Problem, beta: Floats, free: Indices, iterations: int) -> Floats:
    """Lower the absolute error, narrowing its rounded centre as the residuals shrink."""
    width = np.inf
    for _ in range(10):
        typical = max(0.3 * median(np.abs(problem.residuals(beta))), problem.rows.resolution)
        if not typical < 0.5 * width:
            break
        width = typical
        beta = solve(
            Objective(problem, SmoothAbsolute(width)),
            beta,
            free,
            tolerance=2 * _ROUGH,
            max_iterations=iterations,
        ).beta
    return beta


def _concentrate(
    problem: Problem, beta: Floats, scale: float, free: Indices
) -> tuple[float, Floats]:
    """Take a few steps of the S-estimator, which lower the M-scale."""
    loss = Modal(S_BANDWIDTH * scale)
    beta = solve(Objective(problem, loss), beta, free, tolerance=_ROUGH, max_iterations=2).beta
    return m_scale(problem.rows, problem.residuals(beta), len(free)), beta


def _halves(problem: Problem) -> Iterator[Indices]:
    """Yield halves that are central in y and in X, and one from each end of X's main axis."""

    def lowest(key: Floats) -> Indices:
        return np.flatnonzero(key <= median(key) + 1e-9 * np.abs(key).max())

    yield np.flatnonzero(
        np.abs(problem.rows.y - median(problem.rows.y)) <= _mad(problem.rows.y) * (1 + 1e-9)
    )
    X = problem.rows.columns()
    X = X[:, np.ptp(X, axis=0) > 0]
    if X.shape[1]:
        z = (X - X.mean(axis=0)) / X.std(axis=0)
        axis = z @ np.linalg.eigh(z.T @ z)[1][:, -1]
        yield from (lowest(key) for key in (np.einsum("ij,ij->i", z, z), axis, -axis))


def _mad(values: Floats) -> float:
    return median(np.abs(values - median(values)))


def _elemental(problem: Problem, base: Floats, free: Indices) -> list[Floats]:
    """Return the best two of the fits through random subsets of a few rows."""
    problem, random = problem.thinned(_ELEMENTAL_ROWS), np.random.default_rng(_SEED)
    fits = []
    for _ in range(_ELEMENTAL_SUBSETS):
        rows = problem.rows.order[random.choice(len(problem), len(free) + 1, replace=False)]
        beta = solve(
            Objective(problem.subset(rows), Squared()), base, free, tolerance=0.3, max_iterations=5
        ).beta
        fits.append((m_scale(problem.rows, problem.residuals(beta), len(free), 0.05), beta))
    return [beta for _, beta in sorted(fits, key=lambda pair: pair[0])[:2]]
