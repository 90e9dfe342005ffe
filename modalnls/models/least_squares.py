"""Penalized nonlinear least squares."""

from typing import Any

from modalnls.core.losses import Loss
from modalnls.core.penalties import Penalty
from modalnls.estimators.absorbed import AbsorbedLeastSquares
from modalnls.estimators.least_squares import LeastSquares
from modalnls.models.parametric import PenalizedModel
from modalnls.results.fitted import ResultsWrapper


class PenalizedNLS(PenalizedModel):
    """Nonlinear least squares with variable selection. It estimates the mean, and is not robust.

    The arguments are those of :class:`~modalnls.models.parametric.PenalizedModel`.
    """

    title = "Penalized Least Squares Results"
    absorbs = True

    def fit(
        self,
        penalty: str | Penalty | None = "scad",
        *,
        loss: Loss | None = None,
        alpha: str | float = "auto",
        criterion: str = "ebic",
        standardize: bool = True,
        start_params: Any = None,
        cov_type: Any = "HC3",
        cov_kwds: dict[str, Any] | None = None,
        allowance: bool = True,
        progress: bool = False,
    ) -> ResultsWrapper:
        """Fit, select and compute standard errors, as :meth:`PenalizedModalNLS.fit` does.

        `loss` replaces the squared error by a :class:`Loss` of your own.
        """
        if not isinstance(loss, Loss | None):
            raise TypeError(f"loss must be a Loss or None, not {loss!r}.")
        kind = LeastSquares if self.dataset.absorbed is None else AbsorbedLeastSquares
        estimator = kind() if loss is None else kind(loss)
        return self._fit(self._options(estimator, locals()), progress)
