"""Simulated data with known coefficients, and how a fit to it is scored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from modalnls import MeanFunction, PenalizedModalNLS, expmodel, linear, shifted_expmodel

Array = NDArray[Any]

ERRORS: dict[str, Callable[[Generator, int], Array]] = {
    "normal": lambda rng, n: rng.normal(size=n),
    "t(3)": lambda rng, n: rng.standard_t(3, n),
    "mixture": lambda rng, n: rng.normal(size=n) * np.where(rng.random(n) < 0.1, 9, 1),
}


@dataclass(frozen=True)
class Draw:
    """A data set. `truth` has the first `fixed` parameters, never selected, and then the slopes."""

    y: Array
    X: Array
    g: MeanFunction
    truth: Array
    fixed: int = 0

    def fit(self, model: Any = PenalizedModalNLS, **options: Any) -> Any:
        return model(self.y, self.X, self.g).fit(**options)

    def oracle(self) -> "Draw":
        """The same data with only the columns that matter."""
        columns = self.truth[len(self.truth) - self.X.shape[1] :] != 0
        return replace(self, X=self.X[:, columns], truth=self.truth[self.truth != 0])

    def score(self, result: Any) -> dict[str, float]:
        """Count the slopes' zeros, errors and coverage. A true slope that is dropped is a miss."""
        truth, params = self.truth[self.fixed :], result.params[self.fixed :]
        low, high = result.conf_int()[self.fixed :].T
        real = truth != 0
        return {
            "failed": not result.converged,
            "C": (params[~real] == 0).sum(),
            "IC": (params[real] == 0).sum(),
            "noise": (params[~real] != 0).any(),
            "squares": ((params - truth) ** 2).sum(),
            "worst": np.abs(params - truth).max(),
            "bias": (params[real] / truth[real] - 1).mean(),
            "coverage": ((low <= truth) & (truth <= high))[real].mean(),
        }


def sparse(p: int, *leading: float) -> Array:
    return np.r_[leading, np.zeros(p - len(leading))]


def paper(rng: Generator, n: int = 400, p: int = 12, errors: str = "normal") -> Draw:
    """The paper's (4.2), with its constant 1/2 taken as known."""
    X, beta = rng.normal(scale=0.5**0.5, size=(n, p)), sparse(p, 1, 2 / 3, 0.5)
    return Draw(np.exp(X @ beta) + ERRORS[errors](rng, n), X, expmodel, beta)


def shifted(rng: Generator, errors: str) -> Draw:
    """The paper's (4.2), with its constant estimated."""
    draw = paper(rng, errors=errors)
    return Draw(draw.y + 0.5, draw.X, shifted_expmodel, np.r_[0.5, draw.truth], fixed=1)


def moderate(rng: Generator, n: int = 400, p: int = 12, errors: str = "normal") -> Draw:
    """A linear model whose three effects have t-values near 5 at n = 400."""
    X, beta = rng.normal(size=(n, p)), sparse(p, 0.25, 0.25, 0.25)
    return Draw(X @ beta + ERRORS[errors](rng, n), X, linear, beta)


def contaminate(
    rng: Generator, draw: Draw, share: float, level: float, centre: Array | None = None
) -> Draw:
    """Give the first rows y ~ N(level, 1), and x ~ N(centre, 0.2**2 I) if a centre is given."""
    y, X, bad = draw.y.copy(), draw.X.copy(), round(share * len(draw.y))
    y[:bad] = rng.normal(level, 1, bad)
    if centre is not None:
        X[:bad] = rng.normal(centre, 0.2, (bad, X.shape[1]))
    return replace(draw, y=y, X=X)


def correlated(rng: Generator, n: int = 400, p: int = 12, rho: float = 0.5) -> Draw:
    """The paper's design with correlation rho**|j - k| between the columns."""
    lags = np.abs(np.subtract.outer(np.arange(p), np.arange(p)))
    X = rng.normal(size=(n, p)) @ np.linalg.cholesky(0.5 * rho**lags).T
    beta = sparse(p, 1, 2 / 3, 0.5)
    return Draw(np.exp(X @ beta) + rng.normal(size=n), X, expmodel, beta)


def with_constant(X: Array) -> Array:
    return np.column_stack([np.ones(len(X)), X])
