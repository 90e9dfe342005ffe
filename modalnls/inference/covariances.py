"""The covariance types. Each says how rows depend on each other, and corrects for few of them."""

from dataclasses import dataclass, replace

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.inference.equations import FULL_LEVERAGE, Equations
from modalnls.inference.freedom import Freedom


class CovarianceType:
    """Independent rows, with no correction: HC0. A subclass overrides what it does otherwise."""

    #: Whether the meat holds under uneven spread.
    robust = True

    @property
    def name(self) -> str:
        """What the summary calls it."""
        return type(self).__name__

    def facts(self) -> list[tuple[str, str]]:
        """Return further lines for the summary."""
        return []

    def meat(self, equations: Equations) -> Floats:
        """Return the covariance of the summed scores: n Omega."""
        scores = equations.scores
        return scores.T @ scores

    def corrected(self, equations: Equations) -> Equations:
        """Undo what fitting has taken from the scores."""
        return equations

    def df(self, equations: Equations) -> float:
        """Return the degrees of freedom of a test."""
        return equations.residual_df

    def variance(self, equations: Equations) -> tuple[Floats, Freedom]:
        """Return the corrected meat, and its degrees of freedom."""
        return self.meat(self.corrected(equations)), Freedom(self.df(equations))

    def blind_directions(self, equations: Equations) -> dict[str, Floats]:
        """Return, by what causes them, the directions in which the meat is zero by construction."""
        lone = equations.leverage > FULL_LEVERAGE
        rows = equations.basis[lone].T * np.sqrt(equations.weight[lone])
        return {"": rows} if lone.any() else {}

    @property
    def meat_df(self) -> float:
        """Where rows are dependent, the meat's degrees of freedom. Selection allows for them."""
        return np.inf

    @property
    def groupings(self) -> tuple[Indices, ...]:
        """Each row's cluster, for every set of clusters. Folds keep the first set whole."""
        return ()

    def describe(self, way: int, code: int) -> str:
        """Name a cluster of one set."""
        return f"cluster {code + 1} of set {way + 1}"

    @property
    def resampled_unit(self) -> str:
        """What `random_counts` weighs."""
        return "rows"

    def random_counts(self, n: int, random: np.random.Generator) -> Floats:
        """Draw how often each row counts in a bootstrap replicate, with mean and variance 1."""
        return random.exponential(size=n)


@dataclass(frozen=True)
class Heteroskedastic(CovarianceType):
    """MacKinnon and White's HC0 to HC3."""

    order: int = 3

    @property
    def name(self) -> str:
        return f"HC{self.order}"

    def corrected(self, equations: Equations) -> Equations:
        if self.order < 2:
            return equations.rescaled(
                (len(equations.psi) / equations.residual_df) ** (self.order / 2)
            )
        lone, psi = equations.leverage > FULL_LEVERAGE, equations.psi
        inflated = equations.rescaled(leverage_inflation(equations, (self.order - 1) / 2))
        # Such a row's residual is zero by construction, so the others' variance stands in.
        pooled = np.sqrt(psi @ psi / equations.classical_df)
        return replace(inflated, psi=np.where(lone, pooled, inflated.psi))

    def blind_directions(self, equations: Equations) -> dict[str, Floats]:
        return super().blind_directions(equations) if self.order < 2 else {}


def leverage_inflation(equations: Equations, power: float) -> Floats:
    """Undo each row's leverage. Absorbed effects count as in HC2: HC3 would count them twice."""
    left = 1.0 if equations.absorption is None else 1 - equations.absorption.leverage
    own = np.minimum(equations.leverage / left, np.maximum(equations.leverage, 0.5))
    return np.asarray(
        np.where(equations.leverage > FULL_LEVERAGE, 1, 1 - own) ** -power / np.sqrt(left)
    )


@dataclass(frozen=True)
class Classical(CovarianceType):
    """Errors that are alike in every row: psi**2 and psi' are pooled, as in the paper's (4.1)."""

    robust = False

    @property
    def name(self) -> str:
        return "nonrobust"

    def meat(self, equations: Equations) -> Floats:
        shares = equations.kept * equations.multiplier
        basis = equations.basis * shares[:, None]
        return np.asarray(basis.T @ basis * (equations.psi @ equations.psi / (shares @ shares)))

    def corrected(self, equations: Equations) -> Equations:
        shares = equations.kept * equations.multiplier
        pooled = shares * equations.curvature.sum() / shares.sum()
        return replace(
            equations.rescaled(np.sqrt(equations.kept.sum() / equations.classical_df)),
            curvature=pooled,
        )

    def blind_directions(self, equations: Equations) -> dict[str, Floats]:
        return {}
