"""The one solver: modal EM with damped Gauss-Newton steps.

The E-step weighs the rows (`Objective.expand`) and the M-step lowers the penalized, weighted
quadratic (`m_step`). Damping keeps the objective from rising. Near the solution the weights give
way to the loss's own curvature, which makes the last steps Newton's. Absorbed effects are
projected out before each step (`Objective.projected`).
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from modalnls._typing import Bounds, Floats, Indices
from modalnls.core.algebra import is_definite
from modalnls.core.mstep import Shrinkage, m_step
from modalnls.core.objective import Expansion, Objective
from modalnls.core.problem import Problem
from modalnls.core.ranges import SEED, plausible
from modalnls.functions.signs import search_bounds, step_bounds

#: Tolerances on the distance to the optimum, in standard errors: for what is reported, and for
#: fits that only steer a search.
TIGHT, LOOSE = 1e-8, 0.03
MAX_ITERATIONS = 1000

ROUNDING = (16 * float(np.finfo(float).eps)) ** 2
# When rounding in g stops all progress, this distance still counts as converged.
STALLED = 1e-4
# So does this one, if so many slight steps have failed on a numerical g.
_NOISY, _MOST_POOR_STEPS = 0.5, 3
# Newton steps begin once MEM's steps are shorter than this many standard errors.
_NEWTON_RANGE = 2.0
# On many rows, a Gram matrix is reused once steps move the fit by less than this many scales.
_REUSE_RANGE = 0.5
# Slow progress for this long means a curved valley, which two-leg steps follow far better.
_VALLEY_AFTER = 8
# Eigenvalues of a unit Gram matrix: one that is rounding, and one that no error in a numerical
# derivative could produce.
_SINGULAR, _REGULAR = 1e-14, 1e-8
# Enough other points, on enough rows, for one of them to lie off any plateau.
_PROBES, _PROBE_ROWS = 64, 200
# A step stops short of changing a kept sign while that leaves this share of its gain.
_LEFT_OF_STEP = 0.01
# Unless progress is slow, a projection serves until the weights have changed by this share.
_STALE = 0.1
# Among many levels some always lie where two modes merge, and creep. So the tolerance is at
# least this many standard errors for each row.
CREEP = 3e-9


@dataclass
class Workspace:
    """What the solver remembers between steps and between related solves: the last Gram matrix."""

    free: Indices | None = None
    unit_gram: Floats | None = None

    def recall(self, free: Indices) -> Floats | None:
        """Return the Gram matrix over its information, if it covers the parameters at `free`."""
        if self.free is None or self.unit_gram is None or not set(free) <= set(self.free):
            return None
        if len(free) == len(self.free):
            return self.unit_gram
        inside = np.searchsorted(self.free, free)
        return self.unit_gram[np.ix_(inside, inside)]


class Solution(NamedTuple):
    """Where the solver stopped, and whether that is an optimum and not a plateau.

    `problem` is the one that was solved, with any absorbed effects as they were fitted.
    """

    problem: Problem
    expansion: Expansion
    converged: bool
    iterations: int = 0
    workspace: Workspace | None = None

    @property
    def beta(self) -> Floats:
        """The parameters."""
        return self.expansion.beta

    @property
    def fitted(self) -> Floats:
        """g for each row."""
        return self.expansion.fitted

    @property
    def loss(self) -> float:
        """The summed loss, without the penalty."""
        return self.expansion.loss


def solve(
    objective: Objective,
    start: Floats | Expansion,
    free: Indices,
    shrinkage: Shrinkage | None = None,
    *,
    tolerance: float = TIGHT,
    max_iterations: int = MAX_ITERATIONS,
    warm: bool = False,
    after: Solution | None = None,
    projects: bool = True,
) -> Solution:
    """Go downhill from `start`, moving the parameters at the sorted positions `free`.

    Parameters
    ----------
    start : ndarray or Expansion
        An expansion of the same objective and `free` saves one pass over the rows.
    shrinkage : Shrinkage, optional
        The penalty on the parameters at `free`.
    warm : bool
        Whether the start is near the solution, so that Newton steps may begin at once.
    after : Solution, optional
        A solution for the same g and much the same rows, whose workspace is taken over.
    projects : bool
        False lets absorbed effects follow the slopes by the last projection, to first order.
    """
    problem = objective.problem
    bounds = _at(problem.bounds, free)
    projects = projects and problem.effects is not None
    walk = _Walk(
        objective, free, bounds, shrinkage, (after and after.workspace) or Workspace(), projects
    )
    enough = max(tolerance, CREEP * len(problem) * projects * objective.loss.has_newton)
    if not isinstance(start, Expansion):
        start = walk.expand(problem.clip(start), warm)
    if not start.loss < np.inf:
        return Solution(problem, start, False)
    end, converged, iterations = walk.run(start, enough, max_iterations)
    # A fit that only steers a search is spared the exact projection, and the check.
    if projects and tolerance < STALLED:
        walk.objective = walk.objective.projected(end, enough, np.inf)[0]
        end = walk.objective.expand(end.beta, free)
    if converged and tolerance < LOOSE and problem.g.has_local_optima:
        converged = not walk.is_on_plateau(end)
    return Solution(walk.objective.problem, end, converged, iterations, walk.workspace)


def _at(bounds: Bounds, free: Indices) -> Bounds:
    return bounds and (bounds[0][free], bounds[1][free])


def is_on_plateau(problem: Problem, beta: Floats, free: Indices) -> bool:
    """Say whether g has lost a direction at `beta` that it has at other values of `free`."""
    # The loss's weights are left out, since rejecting rows is not g's doing.
    found = rank(problem.gram(beta, free, np.ones(len(problem))))
    if found >= min(len(free), len(problem)):
        return False
    # A plateau is one even if the bounds allow nothing else.
    few = replace(
        problem.thinned(_PROBE_ROWS + 2 * len(free)), bounds=search_bounds(problem.g, None, beta)
    )
    for probe in plausible(few, beta, free, _PROBES, np.random.default_rng(SEED)):
        # The user never asked for this point, so a failure there proves nothing.
        with suppress(Exception):
            if rank(few.gram(probe, free, np.ones(len(few))), _REGULAR) > found:
                return True
    return False


def rank(gram: Floats, tolerance: float = _SINGULAR) -> int:
    """Count the directions that a Gram matrix determines, whatever the parameters' units."""
    alive = (gram.diagonal() > 1e-280) & (gram.diagonal() < np.inf)
    sizes = np.sqrt(gram.diagonal()[alive])
    unit = gram[alive][:, alive] / sizes / sizes[:, None]
    return int((np.linalg.eigvalsh(unit) > tolerance).sum())


@dataclass
class _Walk:
    objective: Objective
    free: Indices
    bounds: Bounds
    shrinkage: Shrinkage | None
    workspace: Workspace
    projects: bool
    _rounding: tuple[Expansion | None, float] = None, 0.0
    _goal: float = np.inf
    _poor_steps: int = 0
    _held_back: bool = False

    def __post_init__(self) -> None:
        self.reuses_gram = self.objective.has_costly_gram(self.free) and not self.projects

    def project(self, here: Expansion, tolerance: float, slow: bool) -> tuple[Expansion, float]:
        """Move the absorbed effects, and say by how many standard errors."""
        if not self.projects:
            return here, 0.0
        before = self.objective
        self.objective, drift = before.projected(here, _STALE * (not slow), _STALE * tolerance)
        return here if self.objective is before else self.expand(here.beta, here.newton), drift

    def expand(self, beta: Floats, newton: bool) -> Expansion:
        """Where a Gram matrix is costly, a Newton step rescales the last one that MEM summed."""
        recalled = self.workspace.recall(self.free) if newton and self.reuses_gram else None
        if newton and recalled is None:
            newton = self.objective.loss.has_newton and not self.reuses_gram
        here = self.objective.expand(beta, self.free, newton, recalled)
        if here.loss < np.inf:
            if here.newton and not is_definite(here.gram):
                return self.expand(beta, False)
            if self.reuses_gram and not newton and here.information > 0:
                self.workspace.free = self.free
                self.workspace.unit_gram = here.gram / here.information
        return here

    def propose(self, here: Expansion, damping: Floats | None) -> tuple[Floats, float]:
        """Return the M-step's point, and the squared length of the step in the Gram metric.

        A parameter that is to keep its sign crosses zero only once little is to gain on this side.
        """
        gram = here.gram if damping is None else here.gram + np.diag(damping)
        beta, length = self._step(here, gram, self.bounds)
        g, bounds = self.objective.problem.g, self.objective.problem.bounds
        self._held_back = False
        if g.signs is None or (near := step_bounds(g, bounds, here.beta)) is None:
            return beta, length
        # A step that only shrinks a parameter does no harm.
        if ((np.clip(beta, *near) == beta) | (abs(2 * beta - here.beta) < abs(here.beta))).all():
            return beta, length
        short = self._step(here, gram, _at(near, self.free))
        if short[1] < _LEFT_OF_STEP * length:
            short = self._step(here, gram, _at(step_bounds(g, bounds, here.beta, True), self.free))
        self._held_back = short[1] < _LEFT_OF_STEP * length
        return short

    def _step(self, here: Expansion, gram: Floats, bounds: Bounds) -> tuple[Floats, float]:
        current = here.beta[self.free]
        moved = m_step(gram, here.score, current, bounds, self.shrinkage)
        beta = here.beta.copy()
        beta[self.free] = moved
        step = moved - current
        return beta, float(step.dot(gram).dot(step))

    def penalty(self, beta: Floats) -> float:
        return 0.0 if self.shrinkage is None else self.shrinkage.value(beta[self.free])

    def gain(self, here: Expansion, there: Expansion, length: float) -> float:
        """Return the objective's fall as a share of what the quadratic promised."""
        if there.loss == np.inf:
            return -np.inf
        step = (there.beta - here.beta)[self.free]
        modelled = float(step.dot(here.score)) - 0.5 * float(here.gram.dot(step).dot(step))
        fall = here.loss - there.loss
        noise = 1e-9 * here.loss + 1e-13 * abs(here.loss * here.magnitude) ** 0.5
        if length < noise and abs(fall) < noise:
            # The difference of two sums is rounding here, but the scores are still exact.
            return 1 + (0.5 * float(step @ (here.score + there.score)) - modelled) / (0.5 * length)
        relief = self.penalty(here.beta) - self.penalty(there.beta)
        return (fall + relief) / max(modelled + relief, 0.25 * length, 1e-300)

    def is_negligible(self, here: Expansion, length: float, tolerance: float) -> bool:
        """Say whether a step of this squared length is within the tolerance, or rounding."""
        if (excess := length - tolerance**2 * here.variance) <= 0:
            return True
        if self._rounding[0] is not here:
            current = here.beta[self.free]
            size = here.magnitude + abs(float(here.gram.diagonal().dot(current * current)))
            self._rounding = here, ROUNDING * size
        return bool(excess <= self._rounding[1])

    def is_optimal(self, here: Expansion, beta: Floats, length: float, tolerance: float) -> bool:
        """Say whether the undamped step to `beta` is negligible, and reaches no zero or bound."""
        if self._held_back or not self.is_negligible(here, length, tolerance):
            return False
        if self.shrinkage is None and self.bounds is None:
            return True
        return bool((self._pattern(beta) == self._pattern(here.beta)).all())

    def is_on_plateau(self, here: Expansion) -> bool:
        """A parameter that the penalty holds at zero is out of the model, and not on a plateau."""
        inside = (here.beta[self.free] != 0) | (self.shrinkage is None)
        return rank(here.gram[inside][:, inside]) < inside.sum() and is_on_plateau(
            self.objective.problem, here.beta, self.free[inside]
        )

    def _pattern(self, beta: Floats) -> Floats:
        values = beta[self.free]
        pattern = (values == 0) * 1.0
        if self.bounds is not None:
            pattern += 2 * ((values == self.bounds[0]) | (values == self.bounds[1]))
        return pattern

    def run(
        self, here: Expansion, tolerance: float, max_iterations: int
    ) -> tuple[Expansion, bool, int]:
        damping, growth, failures = 0.0, 4.0, 0
        # Damping follows the largest recent diagonal (More 1978), so that a parameter whose
        # derivative fades is not flung onto a plateau.
        damping_scale = here.gram.diagonal()
        iteration, stale, drift = 0, False, 0.0
        newton_range = (
            _REUSE_RANGE**2 * len(self.objective.problem) if self.reuses_gram else _NEWTON_RANGE**2
        )
        for iteration in range(max_iterations):
            here, drift = self.project(here, tolerance, iteration > _VALLEY_AFTER)
            damping_scale = damping_scale if iteration else np.abs(here.gram.diagonal())
            beta, length = self.propose(here, damping * damping_scale if damping else None)
            if self.is_optimal(here, beta, length, tolerance) and (
                not damping or self.is_optimal(here, *self.propose(here, None), tolerance)
            ):
                if drift > tolerance:
                    continue
                return here, True, iteration
            if self.is_negligible(here, length, 0.0):
                # The objective cannot see such a step, but it may settle a zero or a bound.
                if (self._pattern(beta) == self._pattern(here.beta)).all():
                    break
                there = self.expand(beta, here.newton)
                if there.loss == np.inf:
                    break
                if not damping:
                    return there, True, iteration + 1
                here, damping = there, 0.0
                continue
            if failures > 30:
                break
            near = here.newton or length < newton_range * here.variance
            there = self.expand(beta, near and not failures and not stale)
            gain = self.gain(here, there, length)
            if -np.inf < gain < 0.5 and iteration > _VALLEY_AFTER:
                # Heavier damping turns the second leg across the valley, back to its floor.
                second = self.propose(there, max(damping, 0.1 * damping**0.5) * damping_scale)[0]
                beyond = self.expand(second, False)
                if beyond.loss + self.penalty(second) < there.loss + self.penalty(beta):
                    fall = here.loss + self.penalty(here.beta) - beyond.loss - self.penalty(second)
                    there, gain = beyond, max(gain, fall / length)
            stale = self.reuses_gram and here.newton and not 0.7 < gain < 1.3
            if gain < 0.25 and self._is_stalled(here, length):
                remaining = self.propose(here, None)[1]
                return here, self.is_negligible(here, remaining, _NOISY), iteration + 1
            if gain > 1e-4:
                here, growth, failures = there, 4.0, 0
                damping_scale = np.maximum(0.5 * damping_scale, here.gram.diagonal())
                if gain < 0.25:
                    damping = max(2 * damping, 1e-2 * self._bend(here, damping_scale))
                elif gain > 0.6:
                    damping = damping / 5 if damping > 1e-15 else 0.0
            elif here.newton:
                here, failures = self.expand(here.beta, False), failures + 1
            else:
                damping = max(growth * damping, 1e-2 * self._bend(here, damping_scale))
                growth, failures = min(2 * growth, 100.0), failures + 1
        close = self.is_optimal(here, *self.propose(here, None), max(tolerance, STALLED))
        return here, close and drift < LOOSE, iteration + 1

    def _is_stalled(self, here: Expansion, length: float) -> bool:
        """Count a poor step, and say whether slight ones keep failing with no progress between.

        A g that solves an equation numerically is rough at the scale of its own tolerance.
        """
        if not (self.objective.problem.g.is_slow and length < _LEFT_OF_STEP * here.variance):
            return False
        if here.loss < self._goal:
            self._goal = here.loss - _LEFT_OF_STEP**0.5 * self.propose(here, None)[1]
            self._poor_steps = 0
        self._poor_steps += 1
        return self._poor_steps > _MOST_POOR_STEPS

    def _bend(self, here: Expansion, damping_scale: Floats) -> float:
        """The curvature along the undamped step: less damping than this changes nothing."""
        beta, length = self.propose(here, None)
        step = (beta - here.beta)[self.free]
        ratio = 30 * length / (damping_scale @ (step * step) or 1.0)
        return float(ratio) if ratio > 1e-14 else 1e-14
