"""The results of composite quantile regression."""

from typing import Any

import numpy as np
import pandas as pd

from modalnls.estimation.quantiles import CompositeLoss
from modalnls.exceptions import unknown
from modalnls.results.base import Results
from modalnls.results.fitted import Record
from modalnls.results.prediction import row_weights
from modalnls.results.render import Table, number
from modalnls.results.summary import Report


class QuantileResults(Results):
    """The results of `PenalizedCQR`. The fitted values lie at the centre of the fitted quantiles.

    Attributes
    ----------
    quantiles : ndarray
        The levels.
    quantile_weights, intercepts : array_like
        For each level, its weight (they average 1) and its intercept, which includes any additive
        constant of g.
    """

    def __init__(self, model: Any, record: Record) -> None:
        super().__init__(model, record)
        loss, sample = self.fit.loss, self.fit.sample
        assert isinstance(loss, CompositeLoss)
        self.quantiles, self._offsets = loss.levels, loss.offsets
        model.remember(self.params, float(self.fit.beta[len(self.params) :].sum()))
        with np.errstate(all="ignore"):
            few = sample.X[:: len(sample) // 200 + 1]
            jacobian = sample.g.linearize(few, self.fit.beta, self.fit.free)[1]
        constant = self.fit.beta[self.fit.free[(jacobian == 1).all(axis=0)]].sum()
        self.quantile_weights, self.intercepts = (
            pd.Series(values, loss.levels) if model.dataset.rows.labelled else values
            for values in (loss.weights, loss.offsets + constant)
        )

    def predict(self, exog: Any = None, quantile: float | None = None) -> Any:
        """Return the centre of the fitted quantiles for new rows, or one of those quantiles.

        A quantile's distance from the centre follows the row's weight, as in `get_prediction`.
        """
        if quantile is None:
            return super().predict(exog)
        (match,) = np.nonzero(np.isclose(self.quantiles, quantile))
        if not len(match):
            raise ValueError(unknown("quantile", quantile, self.quantiles.round(6)))
        rows = self.model.encode(exog)[1]
        offsets = np.full(len(rows.used), np.nan)
        with np.errstate(all="ignore"):
            weights = row_weights(self, rows, None, own=exog is None)
            offsets[rows.used] = self._offsets[match[0]] / np.sqrt(weights)
        return super().predict(exog) + offsets

    def _report(self) -> Report:
        report = super()._report()
        if len(self.quantiles) == 1:
            return report._replace(right=[*report.right, ("Quantile:", f"{self.quantiles[0]:g}")])
        rows = [["quantile", "weight", "intercept"]]
        for level, weight, value in zip(
            self.quantiles, self.quantile_weights, self.intercepts, strict=True
        ):
            rows.append([f"{level:.4g}", f"{weight:.3f}", number(value)])
        return report._replace(tables=(Table(rows),))
