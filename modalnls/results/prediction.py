"""Confidence bands and prediction intervals."""

from typing import TYPE_CHECKING, Any

import numpy as np
from statsmodels.regression._prediction import PredictionResults

from modalnls._typing import Floats
from modalnls.data.dataset import Rows, names_in, read_weights

if TYPE_CHECKING:
    from modalnls.results.fitted import Fitted


def row_weights(results: "Fitted", rows: Rows, weights: Any, own: bool) -> Floats | float:
    """The precision weights: those given, the rows' own, their column's, or a typical row's."""
    data = results.model.dataset
    if weights is None and rows.table is not None and data.weights_name is not None:
        weights = data.weights_name if data.weights_name in names_in(rows.table) else None
    if np.isscalar(weights) and not isinstance(weights, str):
        weights = np.full(len(rows.labels), weights)
    precision = data.weights if own and weights is None else read_weights(rows, weights)
    return results.typical_weight if precision is None else precision


def error_variance(
    results: "Fitted", fitted: Floats, weights: Floats | float | None = None
) -> Floats:
    """The variance of a new error at these fitted values; by default, for a typical weight."""
    spread = results.fit.spread
    relative = np.ones(len(fitted)) if spread is None else spread.relative(fitted)
    return (results.scale * relative) ** 2 / (
        results.typical_weight if weights is None else weights
    )


def predict(results: "Fitted", exog: Any, weights: Any) -> PredictionResults:
    """Apply the delta method to each row; incomplete rows give NaN."""
    X, rows = results.model.encode(exog)
    precision = row_weights(results, rows, weights, own=exog is None)
    free = results.covariance.estimated
    mean, variance, noise = np.full((3, len(rows.used)), np.nan)
    with np.errstate(all="ignore"):
        fitted, jacobian = results.fit.sample.g.linearize(X, results.fit.beta, free)
        rooted = jacobian @ results.covariance.root
        mean[rows.used], variance[rows.used] = fitted, np.einsum("ij,ij->i", rooted, rooted)
        noise[rows.used] = error_variance(results, fitted, precision)
    labels = rows.index if rows.labelled else None
    return PredictionResults(mean, variance, noise, results.df_resid_inference, "t", labels)
