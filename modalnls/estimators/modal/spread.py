"""The relative spread v of each row's error: log v is linear in features of the fit and columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.core.algebra import median
from modalnls.core.mstep import m_step
from modalnls.core.rows import Rows
from modalnls.estimators.scale import scale_scores

#: In `Spread.sources`, this stands for the fitted value.
FIT = -1
# A feature is not followed into this share of the rows at an end, where it is least known.
_TAIL = 0.01
# A power stays sound for large values, up to this many e-folds beyond the data.
_POWER_REACH = 5.0


@dataclass(frozen=True, eq=False)
class Spread:
    """log v = constant + coefficients @ features. Each array has an entry for each feature.

    A feature is its source x, or log(|x| + offset * typical), kept between `low` and `high`.

    Attributes
    ----------
    sources : ndarray
        A column of X, or `FIT`.
    offsets : ndarray
        NaN for the source itself.
    terms : ndarray
        Numbers the features that enter together, as a factor's columns do.
    typical : ndarray
        The median |x|, where there is an offset.
    """

    sources: Indices
    offsets: Floats
    terms: Indices
    coefficients: Floats
    typical: Floats
    low: Floats
    high: Floats
    constant: float = 0.0

    @classmethod
    def of(cls, features: Sequence[tuple[int, float, int]]) -> "Spread":
        """Take each feature's source, offset and term. They have no effect yet, and no range."""
        sources, offsets, terms = np.array(features, dtype=float).reshape(-1, 3).T
        zeros, far = np.zeros(len(sources)), np.full(len(sources), np.inf)
        return cls(sources.astype(int), offsets, terms.astype(int), zeros, zeros, -far, far)

    def take(self, chosen: np.ndarray) -> "Spread":
        """Keep these features."""
        return replace(self, **{name: values[chosen] for name, values in self._arrays.items()})

    def joined(self, other: "Spread") -> "Spread":
        """Add another spread's features."""
        arrays: Any = {k: np.append(v, getattr(other, k)) for k, v in self._arrays.items()}
        return replace(self, **arrays)

    @property
    def _arrays(self) -> dict[str, Any]:
        return {name: values for name, values in vars(self).items() if name != "constant"}

    def raw(self, X: Floats, fitted: Floats) -> Floats:
        """Return each feature's source, with a row for each feature."""
        raw = X.T[self.sources]
        raw[self.sources == FIT] = fitted
        return raw

    def features(self, raw: Floats) -> Floats:
        """Transform the sources."""
        values, power = raw.copy(), ~np.isnan(self.offsets)
        values[power] = np.log(np.abs(raw[power]) + (self.offsets * self.typical)[power, None])
        return np.fmin(np.fmax(values, self.low[:, None]), self.high[:, None])

    def placed(self, raw: Floats) -> "Spread":
        """Set the features' ranges from these sources."""
        n, far = raw.shape[1], np.full(len(raw), np.inf)
        typical, offset = np.ones(len(raw)), self.offsets > 0
        typical[offset] = np.partition(np.abs(raw[offset]), n // 2, axis=1)[:, n // 2]
        bare = replace(self, typical=typical, low=-far, high=far)
        values, cut = np.sort(bare.features(raw), axis=1), int(_TAIL * n) + 1
        low, tenth, middle, high = values[:, [cut, n // 10, n // 2, -1 - cut]].T
        # A group of zeros is fitted ever closer to zero, and must not take the range with it.
        power = ~np.isnan(self.offsets)
        low = np.where(
            power & (self.sources == FIT), np.fmax(low, tenth - 1.5 * (middle - tenth)), low
        )
        return replace(bare, low=low, high=high + _POWER_REACH * power)

    def centred(self, raw: Floats) -> "Spread":
        """Make v 1 in the median row."""
        return replace(self, constant=-median(self.coefficients @ self.features(raw)))

    def relative(self, X: Floats, fitted: Floats) -> Floats:
        """Return v."""
        logs = self.constant + self.coefficients @ self.features(self.raw(X, fitted))
        return np.asarray(np.exp(np.clip(logs, -100, 100)))

    def raw_of(self, rows: Rows, fitted: Floats) -> Floats:
        """Return `raw` for these rows, without gathering all their columns."""
        parts = [self.raw(X, fitted[span]) for span, X in rows.blocks()]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def on(self, rows: Rows, fitted: Floats) -> Floats:
        """Return v for these rows."""
        return np.concatenate([self.relative(X, fitted[span]) for span, X in rows.blocks()])

    def log_slope(self, fitted: Floats) -> Floats:
        """Return the derivative of log v by the fitted value."""
        own = self.take(self.sources == FIT)
        values = own.features(np.tile(fitted, (len(own.sources), 1)))
        inside = (values > own.low[:, None]) & (values < own.high[:, None])
        slopes = np.where(np.isnan(own.offsets)[:, None], 1.0, np.sign(fitted) * np.exp(-values))
        return np.asarray(own.coefficients @ (inside * slopes))

    def estimated(
        self, raw: Floats, residuals: Floats, df: Floats, scale: float, tolerance: float
    ) -> tuple["Spread", float]:
        """Solve the scale's equation along each feature; return the spread and the scale.

        `residuals` are studentized but not divided by v, and each counts as `df` of a row.
        """
        spread = self.placed(raw)
        features = spread.features(raw)
        centres = features.mean(axis=1)
        design = np.vstack([features - centres[:, None], np.ones(len(df))])
        estimate = np.r_[
            self.coefficients, np.log(scale) + self.constant + self.coefficients @ centres
        ]
        # A plain power runs from constant to proportional errors.
        plain = np.r_[(self.sources == FIT) & (self.offsets == 0), False]
        bounds = (
            (np.where(plain, 0.0, -np.inf), np.where(plain, 1.0, np.inf)) if plain.any() else None
        )
        for _ in range(40):
            share, scores, slopes = scale_scores((residuals * np.exp(-estimate @ design)) ** 2)
            bend = df * np.maximum(slopes, 0.7 * share)
            step = m_step(
                (design * bend) @ design.T, design @ (df * scores), estimate, bounds, None
            )
            step -= estimate
            size = np.abs(step @ design).max()
            estimate += step / max(size, 1.0)
            if not size > tolerance:
                break
        middle, coefficients = median(estimate @ design), estimate[:-1]
        constant = estimate[-1] - middle - coefficients @ centres
        return replace(spread, coefficients=coefficients, constant=constant), float(np.exp(middle))

    def describe(self, columns: Sequence[str]) -> list[str]:
        """Write each feature's factor in v, with the columns' names."""
        texts = []
        for source, offset, slope, typical in zip(
            self.sources, self.offsets, self.coefficients, self.typical, strict=True
        ):
            name = "fit" if source == FIT else columns[source]
            base = f"(|{name}| + {offset * typical:.3g})" if offset else f"|{name}|"
            texts.append(
                f"exp({slope:.3g} * {name})" if np.isnan(offset) else f"{base}^{slope:.2f}"
            )
        return texts

    def __str__(self) -> str:
        return self.describe([])[0] if (self.sources == FIT).all() else "varies"
