"""Errors whose spread follows the fitted level: detecting it, and modelling it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special, stats

from modalnls._typing import Floats
from modalnls.core.algebra import median
from modalnls.core.problem import Problem
from modalnls.estimators.scale import inlier_share, robust_scale

_SIGNIFICANCE = 0.001
_TEST_CUTOFF = 5.0
# The relation is not extrapolated to this share of rows at an end, where it is least known.
_TAIL = 0.01
# A form other than the plain power must be better by this much log-likelihood.
_PREFERENCE = 2.0


@dataclass(frozen=True)
class Spread:
    """The relative spread v = exp(exponent * (level - centre)), with the level kept in a range.

    The level is log(|fit| + offset), which makes v a power of the fit; or, where `offset` is None,
    the fit itself. The offset is in units of `typical`, the median |fit|.
    """

    offset: float | None
    exponent: float = 0.0
    typical: float = 1.0
    low: float = -np.inf
    high: float = np.inf
    centre: float = 0.0

    def level(self, fitted: Floats) -> Floats:
        """Return the centred level of each fitted value."""
        raw = fitted
        if self.offset is not None:
            raw = np.log(np.abs(fitted) + self.offset * self.typical)
        return np.fmin(np.fmax(raw, self.low), self.high) - self.centre

    def relative(self, fitted: Floats) -> Floats:
        """Return v."""
        return np.asarray(np.exp(np.clip(self.exponent * self.level(fitted), -100, 100)))

    def log_slope(self, fitted: Floats) -> Floats:
        """Return the derivative of log v by the fitted value."""
        level = self.level(fitted)
        inside = (level > self.low - self.centre) & (level < self.high - self.centre)
        if self.offset is None:
            return np.where(inside, self.exponent, 0.0)
        size = np.abs(fitted) + self.offset * self.typical
        return np.where(inside, self.exponent * np.sign(fitted) / size, 0.0)

    def placed(self, fitted: Floats) -> "Spread":
        """Set the range and centre from these fitted values."""
        bare = Spread(self.offset, self.exponent, median(np.abs(fitted)))
        level = bare.level(fitted)
        level = np.sort(level[np.isfinite(level)])
        if not len(level):
            return bare
        cut = int(_TAIL * len(level)) + 1 if len(level) > 4 else 0
        # A power stays sound for large values, but not too far beyond the data.
        high = level[-1 - cut] + (0.0 if self.offset is None else 5.0)
        tenth, centre = level[len(level) // 10], level[len(level) // 2]
        # A group of zeros is fitted ever closer to zero, and must not take the range with it.
        low = level[cut] if self.offset is None else max(level[cut], tenth - 1.5 * (centre - tenth))
        return replace(bare, low=low, high=high, centre=centre)

    def __str__(self) -> str:
        if self.offset is None:
            return f"exp({self.exponent:.3g} * fit)"
        base = f"(|fit| + {self.offset * self.typical:.3g})" if self.offset else "|fit|"
        return f"{base}^{self.exponent:.2f}"


def spread_varies(fitted: Floats, residuals: Floats, scale: float) -> bool:
    """Test for rank correlation between |r| and the fit, or its size if it changes sign."""
    near = np.abs(residuals) < _TEST_CUTOFF * scale
    fitted, sizes = fitted[near], np.abs(residuals[near])
    if len(fitted) < 4:
        return False
    ranks = stats.rankdata([sizes, fitted] + [np.abs(fitted)] * (not _one_sign(fitted)), axis=1)
    z = np.nan_to_num(np.corrcoef(ranks)[0, 1:]) * np.sqrt(len(fitted) - 1)
    return bool(2 * special.ndtr(-np.abs(z).max()) < _SIGNIFICANCE)


def _one_sign(fitted: Floats) -> bool:
    return bool(fitted.min() > 0 or fitted.max() < 0)


def choose_spread(problem: Problem, fitted: Floats, parameters: int) -> Spread | None:
    """Fit each form to these residuals, and return the one that leaves them most alike."""
    finite = fitted[np.isfinite(fitted)]
    if not np.ptp(finite) > 1e-9 * np.abs(finite).max():
        return None
    residuals = np.nan_to_num((problem.rows.y - fitted) * problem.precision, nan=np.inf)
    best, least = None, np.inf
    # Over a narrow range a power is an exponential with an exponent that nobody could read.
    wide = _one_sign(finite) and np.abs(finite).max() > 1.5 * np.abs(finite).min()
    for offset in (0.0, None, 1.0, 0.2) if wide else (None, 1.0, 0.2):
        spread, scale = Spread(offset).placed(fitted), None
        for _ in range(30):
            previous = spread
            scale = robust_scale(
                problem.rows, residuals / spread.relative(fitted), parameters, scale, 1e-3
            )
            spread = update_spread(spread, fitted, residuals, scale)
            if change(previous, spread, fitted) < 1e-3:
                break
        relative = spread.relative(fitted) * (scale or 1.0)
        # The likelihood of a t distribution, which a few outliers cannot sway.
        misfit = np.log(relative) + 2.5 * np.log1p(np.minimum((residuals / relative) ** 2, 50) / 4)
        if misfit.sum() < least - _PREFERENCE or best is None:
            best, least = spread, misfit.sum()
    return best


def update_spread(spread: Spread, fitted: Floats, residuals: Floats, scale: float) -> Spread:
    """Take a Newton step on the exponent, so that |r| / v no longer follows the level."""
    spread = spread.placed(fitted)
    squares = np.minimum((residuals / (scale * spread.relative(fitted))) ** 2, 400.0)
    share = inlier_share(squares / 2)
    weight = np.exp(-squares / 4)
    level = spread.level(fitted)
    level = level - share @ level / share.sum()
    moment = share @ level**2
    if not moment > 0:
        return spread
    slope = max((share * weight) @ squares / share.sum() / 2, 0.2)
    step = -(share * level) @ weight / (slope * moment)
    limit = 0.5 * np.sqrt(share.sum() / moment)
    return replace(spread, exponent=spread.exponent + float(np.clip(step, -limit, limit)))


def change(before: Spread, after: Spread, fitted: Floats) -> float:
    """How far a step moved the typical row's log v."""
    return abs(after.exponent - before.exponent) * float(np.abs(after.level(fitted)).mean())
