"""The joint limit of a modal fit, its scale and its spread, from which the bandwidth is chosen."""

from dataclasses import dataclass, replace

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.estimation.bandwidth import MULTIPLES, corrected_residuals
from modalnls.estimation.losses import Modal
from modalnls.estimation.sample import Sample
from modalnls.estimation.scale import robust_scale
from modalnls.estimation.solver import solve
from modalnls.estimation.spread import Spread, change, update_spread

# Under strong skew, a group's fit can sink, narrow its own spread, and so sink further without
# end. A row's spread may therefore fall to no less than this share of that at the reference fit.
_LEAST_SHARE = 0.4
_MOST_ROUNDS = 60


@dataclass(frozen=True)
class Anchor:
    """The fit at the narrowest bandwidth. `reference` is an earlier fit that limits the spread."""

    beta: Floats
    scale: float | None = None
    spread: Spread | None = None
    reference: Floats | None = None

    def weigh(self, sample: Sample) -> Sample:
        """Divide each row's precision by its spread."""
        if self.spread is None:
            return sample
        least = (
            0.0 if self.reference is None else self.spread.relative(sample.fitted(self.reference))
        )
        relative = self.spread.relative(sample.fitted(self.beta))
        return sample.reweighted(1 / np.maximum(relative, _LEAST_SHARE * least))


def corrected(sample: Sample, beta: Floats, scale: float, free: Indices) -> Floats:
    """Return the residuals at the narrowest bandwidth, corrected for leverage."""
    return corrected_residuals(sample, Modal(float(MULTIPLES[0] * scale)), beta, free)


def iterate(sample: Sample, anchor: Anchor, free: Indices, tolerance: float) -> Anchor:
    """Alternate the fit with its scale and spread. The limit does not depend on the way there."""
    moved, precision = 1.0, np.inf
    for iteration in range(_MOST_ROUNDS):
        weighed, beta, previous = anchor.weigh(sample), anchor.beta, anchor.scale
        accuracy = 0.1 * max(tolerance, 0.01 * min(moved, 1.0))
        scale = robust_scale(weighed, weighed.residuals(beta), len(free), previous, accuracy)
        moved = abs(np.log(scale / previous)) if previous and iteration else 1.0
        anchor = replace(anchor, scale=scale)
        if (before := anchor.spread) is not None:
            fitted = sample.fitted(beta)
            # Uncorrected, a smaller spread would give rows leverage, and so a smaller spread again.
            residuals = corrected(weighed, beta, scale, free) * before.relative(fitted)
            spread = update_spread(before, fitted, residuals, scale)
            moved += change(before, spread, fitted)
            anchor = replace(anchor, spread=spread)
            weighed = anchor.weigh(sample)
        if moved < tolerance and precision <= tolerance:
            break
        # An error of e standard errors in the fit moves the scale by less than e / sqrt(n).
        precision = max(tolerance, 0.01 * min(moved, 1.0))
        errors = 0.3 * min(precision, 0.03) * len(sample) ** 0.5
        loss = Modal(float(MULTIPLES[0] * scale))
        solution = solve(
            weighed, loss, beta, free, tolerance=errors, max_iterations=100, warm=iteration > 0
        )
        anchor = replace(anchor, beta=solution.beta)
    return anchor
