"""Production functions. Their inputs are given in levels, and must be positive."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices
from modalnls.functions.base import MeanFunction, Parameter, take_columns
from modalnls.functions.index import expmodel, regress

# Within this distance of rho = 0, the series is more accurate than the closed form.
_SERIES_RANGE = 1e-3


class CobbDouglas(MeanFunction):
    """A * x1**b1 * x2**b2 * ..., with an additive error."""

    name = "cobb_douglas"
    has_local_optima = takes_intercept = False
    positive_inputs = True

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        return [Parameter("A_" if "A" in columns else "A"), *expmodel.parameters(columns)]

    def value(self, X: Floats, beta: Floats) -> Floats:
        return beta[0] * np.exp(np.log(X) @ beta[1:])

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        logs = np.log(X)
        level = np.exp(logs @ beta[1:])
        value = beta[0] * level
        return value, take_columns(np.column_stack([level, value[:, None] * logs]), free)

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        logs = np.column_stack([np.ones(len(X)), np.log(X)])
        return [np.r_[np.exp(guess[0]), guess[1:]] for guess in expmodel.guesses(logs, y)]


class LogCES(MeanFunction):
    """a - v / rho * log(d * K**-rho + (1 - d) * L**-rho), which is Cobb-Douglas at rho = 0."""

    name = "log_ces"
    takes_intercept = False
    positive_inputs = True

    def parameters(self, columns: Sequence[str]) -> list[Parameter]:
        if len(columns) != 2:
            raise ValueError(f"{self.name} takes two columns, but got {len(columns)}.")
        return [*map(Parameter, ["a", "v", "rho", "d"])]

    def value(self, X: Floats, beta: Floats) -> Floats:
        return self.linearize(X, beta, np.arange(0))[0]

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        a, v, rho, d = beta
        ratio = np.log(X[:, 0] / X[:, 1])
        share, by_t, by_d = _effective_share(-rho * ratio, d)
        inputs = np.log(X[:, 1]) + ratio * share
        partials = [np.ones(len(X)), inputs, -v * ratio**2 * by_t, v * ratio * by_d]
        return a + v * inputs, take_columns(np.column_stack(partials), free)

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        a, first, second = regress(np.column_stack([np.ones(len(X)), np.log(X)]), y)
        d = np.clip(first / ((first + second) or 1.0), 0.1, 0.9)
        return [np.array([a, first + second, rho, d]) for rho in (0.0, 1.0)]


def _effective_share(t: Floats, d: float) -> tuple[Floats, Floats, Floats]:
    """Return log(1 + d (e**t - 1)) / t, and its derivatives by t and d."""
    # The numerator generates the cumulants of a Bernoulli(d) variable.
    second = d * (1 - d)
    third, fourth = second * (1 - 2 * d), second * (1 - 6 * second)
    small = np.abs(t) < _SERIES_RANGE
    safe, growth = np.where(small, 1.0, t), d * np.expm1(t)
    share = np.log1p(growth) / safe
    by_t = ((growth + d) / (1 + growth) - share) / safe
    return (
        np.where(small, d + t * (second / 2 + t * (third / 6 + t * fourth / 24)), share),
        np.where(small, second / 2 + t * (third / 3 + t * fourth / 8), by_t),
        special.exprel(t) / (1 + growth),
    )


class CES(LogCES):
    """exp(a) * (d * K**-rho + (1 - d) * L**-rho)**(-v / rho), with an additive error."""

    name = "ces"

    def linearize(self, X: Floats, beta: Floats, free: Indices) -> tuple[Floats, Floats]:
        logarithm, jacobian = super().linearize(X, beta, free)
        value = np.exp(logarithm)
        return value, value[:, None] * jacobian

    def guesses(self, X: Floats, y: Floats) -> list[Floats]:
        return super().guesses(X[y > 0], np.log(y[y > 0]))


cobb_douglas = CobbDouglas()
log_ces = LogCES()
ces = CES()
