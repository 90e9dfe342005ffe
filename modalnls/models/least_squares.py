"""Penalized nonlinear least squares."""

from typing import Any

from modalnls.estimation.methods import LeastSquares
from modalnls.estimation.penalties import Penalty
from modalnls.models.parametric import PenalizedModel
from modalnls.results.fitted import ResultsWrapper


class PenalizedNLS(PenalizedModel):
    """Nonlinear least squares with variable selection. It estimates the mean, and is not robust.

    The arguments are those of :class:`~modalnls.models.parametric.PenalizedModel`.
    """

    title = "Penalized Least Squares Results"

    def fit(
        self,
        penalty: str | Penalty | None = "scad",
        *,
        alpha: str | float = "auto",
        criterion: str = "ebic",
        standardize: bool = True,
        start_params: Any = None,
        cov_type: str = "HC3",
        cov_kwds: dict[str, Any] | None = None,
        progress: bool = False,
    ) -> ResultsWrapper:
        """Fit, select and compute standard errors, as :meth:`PenalizedModalNLS.fit` does."""
        return self._fit(
            LeastSquares(),
            penalty,
            alpha,
            criterion,
            standardize,
            start_params,
            cov_type,
            cov_kwds,
            progress,
        )
