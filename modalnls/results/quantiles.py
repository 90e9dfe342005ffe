"""The results of composite quantile regression."""

from typing import Any

import numpy as np
import pandas as pd

from modalnls.estimators.quantiles.estimator import additive_constant, composite_loss
from modalnls.exceptions import unknown
from modalnls.postfit.prediction import quantile_offsets
from modalnls.postfit.record import Record
from modalnls.results.base import Results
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
        loss, constant = composite_loss(record.fit), additive_constant(record.fit)
        self.quantiles, self._offsets = loss.quantiles, loss.offsets
        self.quantile_weights, self.intercepts = (
            pd.Series(values, loss.quantiles) if model.dataset.rows.labelled else values
            for values in (loss.weights, loss.offsets + constant)
        )

    def predict(  # type: ignore[override]
        self,
        exog: Any = None,
        quantile: float | None = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> Any:
        """Return the centre of the fitted quantiles for new rows, or one of those quantiles.

        A quantile's distance from the centre follows the row's weight, as in `get_prediction`.
        """
        exog = self._new_rows(exog, offset=offset, exposure=exposure)
        if quantile is None:
            return super().predict(exog)
        (match,) = np.nonzero(np.isclose(self.quantiles, quantile))
        if not len(match):
            raise ValueError(unknown("quantile", quantile, self.quantiles.round(6)))
        return super().predict(exog) + quantile_offsets(self.record, exog, self._offsets[match[0]])

    def _report(self) -> Report:
        report = super()._report()
        if len(self.quantiles) == 1:
            return report
        rows = [["quantile", "weight", "intercept"]]
        for level, weight, value in zip(
            self.quantiles, self.quantile_weights, self.intercepts, strict=True
        ):
            rows.append([f"{level:.4g}", f"{weight:.3f}", number(value)])
        return report._replace(tables=(Table(rows),))
