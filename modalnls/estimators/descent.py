"""The search for the best optimum of a loss, which survives a poor guess."""

from collections.abc import Iterator, Sequence

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.core.algebra import median
from modalnls.core.losses import Loss
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import LOOSE, MAX_ITERATIONS, Solution, solve
from modalnls.exceptions import EstimationError

_SEED = 20140701
_SCATTERED, _SCATTER_FINALISTS = 200, 6
# A fit that leaves this share of a constant's loss may be a local optimum, so others are tried.
_POOR_FIT = 0.2
# Another optimum replaces the one below the user's start only if it is better by this chi-square.
_CLEARLY_BETTER = 20.0


class UndefinedError(EstimationError):
    """g is not finite at any start that was tried."""


def search_rows(parameters: int) -> int:
    """How many rows a search needs; more would only cost time."""
    return max(1000, 12 * parameters)


def descend(
    problem: Problem,
    loss: Loss,
    guesses: Sequence[Floats],
    free: Indices,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Go downhill from each guess, and from scattered points too if that ends doubtfully."""
    objective = Objective(problem, loss)

    def run(beta: Floats) -> Solution:
        return solve(objective, beta, free, tolerance=LOOSE, max_iterations=max_iterations)

    best = run(guesses[0])
    for guess in guesses[1:]:
        best = _better(best, run(guess), 0.01)
    if not problem.g.has_local_optima and np.isfinite(best.loss):
        return best
    flat = objective.terms(np.full(len(problem), median(problem.rows.y))).rho.sum()
    sound = best.converged and _is_regular(best)
    if not sound or (best.loss > _POOR_FIT * flat and guesses[0].any()):
        points = list(_scatter(problem, guesses[0], free, zeros_too=not sound))
        losses = [objective.value(point) for point in points]
        for rank in np.argsort(losses)[:_SCATTER_FINALISTS]:
            if np.isfinite(losses[rank]):
                best = _better(best, run(points[rank]), _CLEARLY_BETTER if sound else 0.01)
    flipped = best.beta * guesses[0] < 0
    if flipped.any():
        # Of two mirror-image solutions, the user means the one with the start's signs.
        mirror, others = np.where(flipped, -best.beta, best.beta), free[~flipped[free]]
        mirror = solve(objective, mirror, others, tolerance=LOOSE, max_iterations=20).beta
        best = _better(run(mirror), best, 0.01)
    return best


def _better(holder: Solution, rival: Solution, margin: float) -> Solution:
    gap = 2 * (holder.loss - rival.loss)
    return rival if gap > margin * rival.expansion.variance else holder


def _is_regular(solution: Solution) -> bool:
    """Say whether each parameter still matters, in a way of its own."""
    gram = solution.expansion.gram
    sizes = np.sqrt(gram.diagonal())
    if not (sizes > 0).all():
        return False
    return bool(np.linalg.eigvalsh(gram / sizes / sizes[:, None]).min(initial=1.0) > 1e-13)


def _scatter(problem: Problem, guess: Floats, free: Indices, zeros_too: bool) -> Iterator[Floats]:
    """Yield the guess with its entries at other orders of magnitude, and a few other signs."""
    random = np.random.default_rng(_SEED)
    for draw in range(_SCATTERED):
        decades = (0.5, 1.5, 3.0, 6.0)[draw % 4]
        factors = 10 ** random.uniform(-decades, decades, len(free))
        factors *= random.choice([1, 1, 1, 1, 1, -1], len(free))
        point = guess.copy()
        point[free] *= np.where(random.random(len(free)) < 0.7, factors, 1.0)
        if zeros_too and draw % 3:
            point[free[guess[free] == 0]] = factors[0] / 10
        yield problem.clip(point)


def best_descent(problem: Problem, loss: Loss, guesses: Sequence[Floats], free: Indices) -> Floats:
    """Return the best fit that the guesses lead to, on as many rows as a search needs."""
    best = descend(problem.thinned(search_rows(len(free))), loss, guesses, free)
    if not np.isfinite(best.loss):
        raise UndefinedError
    return best.beta
