"""What absorbed effects take from the residuals, and from their degrees of freedom."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.core.dummies import Dummies, Projection, leverage, reciprocal
from modalnls.core.fit import Fit
from modalnls.functions.absorbed import Absorbed

# The effects that cross the clusters enter CR2 exactly, up to this many levels and cells.
_MOST_LEVELS, _MOST_CELLS = 300, 3_000_000
_LEAST_CURVATURE = 0.25


@dataclass(frozen=True, eq=False)
class Absorption:
    """A fit's effects. `factor` is each row's derivative by them, and the rest the loss's terms."""

    g: Absorbed
    places: Indices
    factor: Floats
    weight: Floats
    curvature: Floats

    @classmethod
    def of(cls, fit: Fit, weight: Floats, curvature: Floats) -> "Absorption | None":
        """Return None if the fit has no absorbed effects."""
        if not isinstance(g := fit.problem.g, Absorbed):
            return None
        factor = np.where(weight > 0, fit.problem.slope(fit.beta), 0.0)
        return cls(g, g.places(fit.problem.rows.columns()), factor, weight, curvature)

    @property
    def leverage(self) -> Floats:
        """The effects' part of each row's leverage: exact for one factor, or a balanced panel."""
        return np.minimum(leverage(self.places, self.weight * self.factor**2), 0.99)

    @cached_property
    def _dummies(self) -> Dummies:
        return Dummies(self.places, self.g.sizes)

    def response(self, columns: Floats, scores: Floats) -> Floats:
        """Return how far the effects move each row's fit, if a column times `scores` is added."""
        return self.moves(self._dummies.weighted(self.factor * scores).T @ columns)

    def moves(self, sums: Floats) -> Floats:
        """Return how far the effects move each row's fit, if `sums` is added to their scores."""
        dummies = self._dummies
        weight, curvature = self.factor**2 * [self.weight, self.curvature]
        masses = np.bincount(dummies.units, weight).astype(float)
        ratios = np.bincount(dummies.units, curvature) * reciprocal(masses)
        # A unit whose two modes are merging has no curvature, and would decide the sum alone.
        curvature += np.maximum(_LEAST_CURVATURE - ratios, 0.0)[dummies.units] * weight
        return np.asarray(
            dummies.weighted(self.factor) @ Projection(dummies, curvature).solve(sums)
        )

    def nested(self, groupings: tuple[Indices, ...]) -> list[int]:
        """List the factors whose every level lies within one cluster of some set."""
        found, owner = [], np.zeros(sum(self.g.sizes), dtype=int)
        for factor, places in enumerate(self.places):
            for codes in groupings:
                owner[places] = codes
                if (owner[places] == codes).all():
                    found.append(factor)
                    break
        return found

    def rank_beyond(self, groupings: tuple[Indices, ...]) -> int:
        """Count the effects but for those nested in the clusters, as fixest and reghdfe do."""
        if not (nested := self.nested(groupings)):
            return self.g.rank
        return 1 + sum(size - 1 for j, size in enumerate(self.g.sizes) if j not in nested)

    def basis_beyond(self, codes: Indices) -> Floats | None:
        """Return a basis of the effects that cross these clusters; None if it is too large.

        Nested effects change neither CR2 nor its degrees of freedom (Pustejovsky and Tipton 2018).
        """
        nested, n = self.nested((codes,)), len(codes)
        crossing = np.delete(self.places, nested, axis=0)
        count = sum(self.g.sizes) - sum(self.g.sizes[factor] for factor in nested)
        if count > _MOST_LEVELS or n * count > _MOST_CELLS:
            return None
        columns, weights = np.zeros((n, count)), self.weight * self.factor**2
        columns[np.arange(n), np.searchsorted(np.unique(crossing), crossing)] = 1.0
        units = np.sqrt(np.maximum(weights @ columns, 1e-300))
        if nested and count:
            own = [np.unique(self.places[factor], return_inverse=True)[1] for factor in nested]
            sizes = [int(places.max()) + 1 for places in own]
            dummies = Dummies(np.array(own) + np.cumsum([0, *sizes[:-1]])[:, None], sizes)
            columns -= dummies.expand(Projection(dummies, weights).regress(columns))
        columns *= self.factor[:, None] / units
        values, vectors = np.linalg.eigh(columns.T @ (columns * self.weight[:, None]))
        return np.asarray(columns @ (vectors[:, values > 1e-9] / np.sqrt(values[values > 1e-9])))
