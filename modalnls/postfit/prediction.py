"""Predictions for the fitted rows or new ones, with their variances."""

from typing import Any

import numpy as np
from statsmodels.regression._prediction import PredictionResults

from modalnls._typing import Floats
from modalnls.data.dataset import UserRows, names_in, read_weights
from modalnls.postfit.record import Record


def row_weights(record: Record, rows: UserRows, weights: Any, own: bool) -> Floats | float:
    """The precision weights: those given, the rows' own, their column's, or a typical row's."""
    data = record.data
    if weights is None and rows.table is not None and data.weights_name is not None:
        weights = data.weights_name if data.weights_name in names_in(rows.table) else None
    if np.isscalar(weights) and not isinstance(weights, str):
        weights = np.full(len(rows.labels), weights)
    precision = data.weights if own and weights is None else read_weights(rows, weights)
    return record.typical_weight if precision is None else precision


def predict(record: Record, exog: Any, weights: Any) -> PredictionResults:
    """Apply the delta method to each row; incomplete rows give NaN."""
    (X, rows), fit, covariance = record.data.encode(exog), record.fit, record.covariance
    precision = row_weights(record, rows, weights, own=exog is None)
    mean, variance, noise = np.full((3, len(rows.used)), np.nan)
    with np.errstate(all="ignore"):
        fitted, jacobian = fit.problem.g.linearize(X, fit.beta, covariance.estimated)
        rooted = jacobian @ covariance.root
        mean[rows.used], variance[rows.used] = fitted, np.einsum("ij,ij->i", rooted, rooted)
        relative = 1.0 if fit.spread is None else fit.spread.relative(X, fitted)
        noise[rows.used] = (fit.scale * relative) ** 2 / precision
    labels = rows.index if rows.labelled else None
    return PredictionResults(mean, variance, noise, covariance.df, "t", labels)


def quantile_offsets(record: Record, exog: Any, offset: float) -> Floats:
    """Return each row's distance from the fit to a quantile that lies `offset` away at weight 1."""
    rows = record.data.encode(exog)[1]
    offsets = np.full(len(rows.used), np.nan)
    with np.errstate(all="ignore"):
        offsets[rows.used] = offset / np.sqrt(row_weights(record, rows, None, own=exog is None))
    return offsets
