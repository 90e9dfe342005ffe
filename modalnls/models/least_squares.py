"""Penalized nonlinear least squares."""

from typing import Any

from modalnls.core.deviance import FAMILIES, Deviance
from modalnls.core.losses import Loss
from modalnls.core.penalties import Penalty
from modalnls.estimators.least_squares import LeastSquares
from modalnls.estimators.quasi_likelihood import QuasiLikelihood
from modalnls.models.parametric import PenalizedModel
from modalnls.postfit import arguments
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
        variance: str = "constant",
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

        `variance` is "constant", or for quasi-likelihood "poisson" (counts and flows), "gamma"
        (amounts with proportional errors) or "binomial" (shares and binary outcomes). `loss`
        replaces the squared error by a :class:`Loss` of your own.
        """
        if not isinstance(loss, Loss | None):
            raise TypeError(f"loss must be a Loss or None, not {loss!r}.")
        estimator = LeastSquares() if loss is None else LeastSquares(loss)
        if arguments.choice(variance, "variance", ["constant", *FAMILIES]) != "constant":
            if loss is not None:
                raise ValueError("Pass variance or loss, not both.")
            estimator = QuasiLikelihood(self._deviance(variance))
        return self._fit(self._options(estimator, locals()), progress)

    def _deviance(self, family: str) -> Deviance:
        data, (low, high) = self.dataset, Deviance(family).limits
        if (outside := (data.y < low) | (data.y > high)).any():
            row = int(outside.argmax())
            raise ValueError(
                f'variance="{family}" needs a response from {low:g} to {high:g}, but '
                f"{data.response} is {data.y[row]:g} in {data.rows.describe(row)}."
            )
        return Deviance(family)
