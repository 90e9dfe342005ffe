"""Confidence bands and prediction intervals."""

from typing import TYPE_CHECKING, Any

import numpy as np
from statsmodels.regression._prediction import PredictionResults

from modalnls._typing import Floats
from modalnls.data.dataset import read_weights

if TYPE_CHECKING:
    from modalnls.results.fitted import Fitted


def error_variance(results: "Fitted", fitted: Floats) -> Floats:
    """The variance of a new error, for a row with weight 1 and this fitted value."""
    spread = results.fit.spread
    return (
        results.scale * (np.ones(len(fitted)) if spread is None else spread.relative(fitted))
    ) ** 2


def predict(results: "Fitted", exog: Any, weights: Any) -> PredictionResults:
    """Apply the delta method to each row; incomplete rows give NaN."""
    X, rows = results.model.encode(exog)
    precision = read_weights(
        rows,
        weights
        if not np.isscalar(weights) or isinstance(weights, str)
        else np.full(len(X), weights),
    )
    if precision is None and exog is None:
        precision = results.model.dataset.weights
    free = results.covariance.estimated
    mean, variance, noise = np.full((3, len(rows.used)), np.nan)
    with np.errstate(all="ignore"):
        fitted, jacobian = results.fit.sample.g.linearize(X, results.fit.beta, free)
        rooted = jacobian @ results.covariance.root
        mean[rows.used], variance[rows.used] = fitted, np.einsum("ij,ij->i", rooted, rooted)
        noise[rows.used] = error_variance(results, fitted) / (1 if precision is None else precision)
    labels = rows.index if rows.labelled else None
    return PredictionResults(mean, variance, noise, results.df_resid_inference, "t", labels)
