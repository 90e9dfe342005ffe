"""Predictions for the fitted rows or new ones, with their variances."""

from typing import Any

import numpy as np
from scipy import special
from statsmodels.regression._prediction import PredictionResults

from modalnls._typing import Floats
from modalnls.core.spread import SpreadModel
from modalnls.data.rows import UserRows, read_weights
from modalnls.functions.index import linear
from modalnls.postfit.record import Record

# With more rows than this, their bands share the median of their degrees of freedom.
_MOST_CONTRASTS = 250
# A link need not be monotone, so it is taken at these places across the index's band.
_BAND = np.linspace(-1, 1, 9)


def row_weights(record: Record, rows: UserRows, weights: Any, own: bool) -> Floats | float:
    """The precision weights: those given, the rows' own, their column's, or a typical row's."""
    data = record.data
    if weights is None and record.options.sampling:
        return 1.0
    if weights is None and data.weights_name is not None and rows.has(data.weights_name):
        weights = data.weights_name
    if np.isscalar(weights) and not isinstance(weights, str):
        weights = np.full(len(rows.labels), weights)
    precision = data.weights if own and weights is None else read_weights(rows, weights)
    return record.typical_weight if precision is None else precision


class Prediction(PredictionResults):
    """statsmodels' predictions, with intervals for new rows that follow the errors' own law.

    `relative` is each row's standard deviation over the law's. If g is a link of an index, `index`
    has that index and its standard error, and the band is the link of the index's.
    """

    def __init__(
        self,
        mean: Floats,
        variance: Floats,
        relative: Floats,
        index: Floats,
        df: Any,
        labels: Any,
        record: Record,
    ) -> None:
        self.law, self.relative, self.df_errors = record.errors, relative, record.covariance.df
        self.limits = getattr(getattr(record.estimator, "loss", None), "limits", (-np.inf, np.inf))
        self.index, self.parts = index, record.fit.problem.g.split()
        self.symmetric = record.symmetric_bands
        if self.law.rows:
            # The law comes from all the rows, however few clusters they form.
            self.df_errors = max(self.law.rows - self.law.parameters, 1)
        super().__init__(mean, variance, (self.law.scale * relative) ** 2, df, "t", labels)

    @np.errstate(all="ignore")
    def conf_int(self, obs: bool = False, alpha: float = 0.05) -> Floats:
        """Return the limits for the fit, or with `obs`, for a new row."""
        band = np.asarray(super().conf_int(False, alpha))
        if self.parts and not self.symmetric:
            half = -special.stdtrit(self.df, alpha / 2) * self.index[1]
            values = [self.parts[0].link(self.index[0] + share * half) for share in _BAND]
            band = np.column_stack([np.fmin.reduce(values), np.fmax.reduce(values)])
        if obs:
            low, middle, high = self.law.limits(alpha, self.df_errors)
            own = np.outer(self.relative, [middle - low, high - middle])
            halves = np.hypot(own, band - self.predicted_mean[:, None])
            band = (self.predicted_mean + middle * self.relative)[:, None] + halves * [-1, 1]
        elif self.symmetric:
            return band
        return np.asarray(np.clip(band, *self.limits))


def predict(record: Record, exog: Any, weights: Any) -> Prediction:
    """Apply the delta method to each row; incomplete rows give NaN."""
    record = record.whole or record
    (X, rows), fit, covariance = record.data.encode(exog), record.fit, record.covariance
    precision, spread = row_weights(record, rows, weights, own=exog is None), record.errors.spread
    mean, variance, relative, df = np.full((4, len(rows.used)), np.nan)
    index = np.full((2, len(rows.used)), np.nan)
    link, inner = fit.problem.g.split() or (linear, fit.problem.g)
    with np.errstate(all="ignore"):
        values, jacobian = inner.linearize(X, fit.beta, covariance.uncertain)
        found, jacobian = covariance.of(jacobian)
        errors = np.sqrt(found.errors**2 + fit.scale**2 * inner.absorbed_variance(X))
        index[:, rows.used] = values, errors
        mean[rows.used] = fitted = link.link(values)
        slope = link.slope(values, fitted)
        variance[rows.used] = (errors if slope is None else errors * slope) ** 2
        relative[rows.used] = _relative(spread, X, fitted, precision)
        if varies := covariance.freedom.varies and len(X) > 0:
            contrasts = jacobian[:: len(X) // _MOST_CONTRASTS + 1]
            own = covariance.freedom.single(contrasts, rough=not record.symmetric_bands)
            df[rows.used] = own if len(own) == len(X) else np.median(own)
    labels = rows.index if rows.labelled else None
    return Prediction(
        mean, variance, relative, index, df if varies else covariance.df, labels, record
    )


def quantile_offsets(record: Record, exog: Any, offset: float) -> Floats:
    """Return each row's distance from the fit to a quantile that lies `offset` away at weight 1."""
    (X, rows), fit = record.data.encode(exog), record.fit
    offsets = np.full(len(rows.used), np.nan)
    with np.errstate(all="ignore"):
        precision = row_weights(record, rows, None, own=exog is None)
        fitted = fit.problem.g.value(X, fit.beta)
        offsets[rows.used] = offset * _relative(fit.spread, X, fitted, precision)
    return offsets


def _relative(spread: SpreadModel | None, X: Floats, fitted: Floats, weights: Any) -> Floats:
    """Return each row's standard deviation over the scale."""
    roots = np.sqrt(weights) * np.ones(len(X))
    return np.asarray((1.0 if spread is None else spread.relative(X, fitted, roots)) / roots)
