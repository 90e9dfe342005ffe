"""The penalized solutions, from the pilot fit up to the empty model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.estimation.methods import Tuned
from modalnls.estimation.mstep import Shrinkage
from modalnls.estimation.penalties import Penalty
from modalnls.estimation.sample import Expansion, Sample, invert, solve_gram
from modalnls.estimation.solver import Solution, solve
from modalnls.estimation.terms import Terms

# The grid starts where a term with this t-value vanishes, and rises by this factor a step.
_FIRST_T, _RATIO = 0.5, 1.25
_MOST_STEPS = 40
# Along the path only the zeros matter, so the solver stops this many standard errors short.
_TOLERANCE = 0.1


@dataclass(frozen=True)
class Path:
    """The penalized problem, with its weights fixed at the pilot fit."""

    pilot: Tuned
    terms: Terms
    penalty: Penalty
    standardize: bool

    @cached_property
    def _gram(self) -> tuple[Floats, float, float]:
        """The pilot's weighted Gram matrix, total weight and total curvature."""
        sample, beta = self.pilot.used, self.pilot.beta
        terms = self.pilot.loss.terms(sample.residuals(beta))
        gram = sample.gram(beta, np.arange(self.terms.size), terms.weight)
        mass = float(terms.weight.sum()) or 1.0
        return gram, mass, max(float(terms.curvature.sum()), 0.05 * mass)

    @cached_property
    def _unit(self) -> Shrinkage:
        """The penalty at alpha = 1."""
        gram, mass, curvature = self._gram
        terms = self.terms
        members = (terms.owner == np.arange(len(terms))[:, None]) * 1.0
        if self.standardize:
            metric, weight = _metric(gram, terms) / mass, curvature
        else:
            metric = np.diag(members.sum(axis=0))
            weight = len(self.pilot.sample) * self.pilot.loss.literal_divisor
        inverse = invert(metric) * (members.T @ members)
        unit = Shrinkage(self.penalty, np.sqrt(terms.widths), members, metric, inverse, weight)
        shares = self.penalty.multipliers(unit.sizes(self.pilot.beta))
        return replace(unit, levels=unit.levels * shares)

    def shrinkage(self, alpha: float) -> Shrinkage:
        """Return the penalty at `alpha`."""
        return replace(self._unit, levels=alpha * self._unit.levels)

    @cached_property
    def grid(self) -> Floats:
        """Values of alpha, from one that drops next to nothing to one that drops every term."""
        unit, beta, gram = self._unit, self.pilot.beta, self._gram[0]
        widths, sizes = self.terms.widths, np.maximum(unit.sizes(beta), 1e-300)
        # A term's standard error, and the curvature along it, in units of its size.
        variance = unit.members @ (unit.metric * invert(gram)).sum(axis=1) / widths
        variance = np.maximum(variance, 1e-300)
        small = _FIRST_T * max(self.pilot.scale, self.pilot.used.resolution) * np.sqrt(variance)
        low = self.penalty.vanishing_level(small / variance / unit.weight, small).min()
        pull = unit.members @ (unit.inverse_metric * gram).sum(axis=1) / widths * sizes
        high = self.penalty.vanishing_level(pull / unit.weight, sizes).max()
        low = float(np.clip(low, 1e-12 * high, 0.1 * high)) if high > 1e-200 else 1.0
        ratio = max(_RATIO, (high / low) ** (1 / _MOST_STEPS))
        return low * ratio ** np.arange(5 * _MOST_STEPS)

    def __iter__(self) -> Iterator[tuple[float, Solution]]:
        """Yield each alpha with its solution, until no term is left to drop."""
        start: Floats | Expansion = self.pilot.beta
        done = self._done
        for position, alpha in enumerate(self.grid.tolist()):
            if position == len(done):
                done.append(self.solve(alpha, start, tolerance=_TOLERANCE))
            yield alpha, done[position]
            start = done[position].expansion
            if self.terms.nonzero(start.beta) <= self.terms.required:
                return

    @cached_property
    def _done(self) -> list[Solution]:
        return []

    def solve(
        self,
        alpha: float,
        start: Floats | Expansion,
        sample: Sample | None = None,
        exempt: frozenset[int] = frozenset(),
        **options: float,
    ) -> Solution:
        """Solve at `alpha` from `start`, leaving the terms in `exempt` unpenalized."""
        shrinkage = self.shrinkage(alpha)
        if exempt:
            shrinkage.levels[list(exempt)] = 0.0
        free, loss = np.arange(self.terms.size), self.pilot.loss
        return solve(sample or self.pilot.used, loss, start, free, shrinkage, warm=True, **options)  # type: ignore[arg-type]


def _metric(gram: Floats, terms: Terms) -> Floats:
    """Each term's Gram matrix, less what the unpenalized parameters and its parents explain."""
    fixed, metric = terms.free(frozenset()), np.zeros_like(gram)
    rest = _partial(gram, fixed)
    for columns, parents in zip(terms.columns, terms.parents, strict=True):
        own = np.ix_(columns, columns)
        if parents:
            both = np.concatenate([columns, *(terms.columns[parent] for parent in parents)])
            local = _partial(rest[np.ix_(both, both)], np.arange(len(columns), len(both)))
            metric[own] = local[: len(columns), : len(columns)]
        else:
            metric[own] = rest[own]
    # A term that the others explain entirely keeps a sliver of size, so that it can be dropped.
    penalized = np.flatnonzero(terms.owner >= 0)
    metric[penalized, penalized] = np.maximum(
        metric[penalized, penalized], 1e-14 * gram[penalized, penalized] + 1e-300
    )
    return metric


def _partial(gram: Floats, given: Indices) -> Floats:
    cross = gram[given]
    return gram - cross.T @ solve_gram(cross[:, given], cross)
