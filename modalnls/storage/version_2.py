"""Reads a document of format 2, by restating it in format 3. Nothing here may change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modalnls._typing import Floats, Indices


@dataclass(frozen=True, eq=False)
class ClippedSpread:
    """The spread of formats 1 and 2: log v = constant + coefficients @ features.

    A feature's source x is a column, or the fitted value where `sources` is -1. The feature is x
    where its offset is NaN, and otherwise log(|x| + offset * typical). It is kept between `low`
    and `high`.
    """

    sources: Indices
    offsets: Floats
    terms: Indices
    coefficients: Floats
    typical: Floats
    low: Floats
    high: Floats
    constant: float

    def relative(self, X: Floats, fitted: Floats, root_weights: Floats) -> Floats:
        """Return v."""
        x = np.where(self.sources < 0, fitted[:, None], X[:, self.sources])
        x = np.where(np.isnan(self.offsets), x, np.log(np.abs(x) + self.offsets * self.typical))
        logs = self.constant + np.fmin(np.fmax(x, self.low), self.high) @ self.coefficients
        return np.asarray(np.exp(np.clip(logs, -100, 100)))

    def follows(self, names: Sequence[str]) -> list[str]:
        """Name the features' sources."""
        return ["the fitted value" if j < 0 else names[j] for j in self.sources]

    def __str__(self) -> str:
        power = self.sources.tolist() == [-1] and self.offsets[0] == 0
        return f"|fit|^{self.coefficients[0]:.2f}" if power else "varies"


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Return the same fit, with the meaning that it had, as a document of format 3."""
    even = {"multiplier": None, "leverage weights": 1.0}
    fit = document["fit"] | even
    fit["method"] = fit["method"] | {"kind": fit["method"]["kind"].removeprefix("absorbed ")}
    fit["first stages"] = [stage | even for stage in fit["first stages"]]
    return {**document, "version": 3, "fit": fit}
