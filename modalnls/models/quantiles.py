"""Penalized composite quantile regression."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from modalnls._typing import Floats
from modalnls.data.parameters import finite_numbers
from modalnls.estimation.methods import Method, Start
from modalnls.estimation.penalties import Penalty
from modalnls.estimation.quantiles import CompositeQuantiles
from modalnls.estimation.sample import Sample
from modalnls.estimation.start import search_rows
from modalnls.estimation.terms import Terms
from modalnls.functions.base import MeanFunction, Shifted
from modalnls.functions.user import nudge
from modalnls.inference.sandwich import factorize
from modalnls.models.parametric import PenalizedModel
from modalnls.results import arguments
from modalnls.results.fitted import ResultsWrapper
from modalnls.results.quantiles import QuantileResults

MAX_QUANTILES = 99


class PenalizedCQR(PenalizedModel):
    """Weighted composite quantile regression with variable selection.

    It resists outliers in the response, but not in the columns. The arguments are those of
    :class:`~modalnls.models.parametric.PenalizedModel`.
    """

    title = "Penalized Composite Quantile Regression Results"
    results_class = QuantileResults
    # The constant that each fit added to g, by the bytes of its params, which leave it out.
    _constants: Mapping[bytes, float] = {}

    def fit(
        self,
        penalty: str | Penalty | None = "scad",
        *,
        quantiles: Any = 9,
        quantile_weights: Any = "optimal",
        alpha: str | float = "auto",
        criterion: str = "ebic",
        standardize: bool = True,
        start_params: Any = None,
        cov_type: str = "HC3",
        cov_kwds: dict[str, Any] | None = None,
        progress: bool = False,
    ) -> ResultsWrapper:
        """Fit, select and compute standard errors.

        Parameters
        ----------
        quantiles : sequence of float, float or int
            The levels, or their number K for k / (K + 1). With several, each has an intercept.
            One level gives quantile regression, with no intercept added.
        quantile_weights : "optimal", "equal" or sequence of float
            "optimal" minimises the estimated variance.
        penalty, alpha, criterion, standardize, start_params, cov_type, cov_kwds, progress
            As in :meth:`PenalizedModalNLS.fit`.

        Returns
        -------
        QuantileResults
        """
        method = _read_method(quantiles, quantile_weights)
        with np.errstate(all="ignore"):
            method = replace(
                method, adds_constant=len(method.levels) > 1 and not self._has_constant(method)
            )
        return self._fit(
            method,
            penalty,
            alpha,
            criterion,
            standardize,
            start_params,
            cov_type,
            cov_kwds,
            progress,
        )

    def predict(self, params: Any, exog: Any = None) -> Any:
        """Return the centre of the quantiles at `params`, for `exog` or the rows that were fitted.

        If g has no constant of its own, that of the fit with these `params` is added to it; for
        other `params`, that of the latest fit.
        """
        latest = [0.0, *self._constants.values()][-1]
        key = self.layout.vector(params, "params").tobytes()
        return super().predict(params, exog) + self._constants.get(key, latest)

    def remember(self, params: Floats, constant: float) -> None:
        """Note the constant that a fit added to g."""
        key = params.tobytes()
        # A new dict, since the copies made by `refit` and `remove_data` share the old one.
        self._constants = {k: v for k, v in self._constants.items() if k != key} | {key: constant}

    def _has_constant(self, method: Method) -> bool:
        """Say whether g's own parameters can shift it by a constant."""
        sample, terms, start = self.problem(method)
        every = np.arange(terms.size)
        few = sample.thinned(search_rows(terms.size))
        beta = nudge(few.columns(), start.guesses(few, every, terms.size)[0], self.parameters)
        # With more columns than rows they span everything, and only the fixed ones count.
        free = every if len(few) > terms.size + 1 else terms.free(frozenset())
        jacobian = np.nan_to_num(self.g.linearize(few.columns(), beta, free)[1], posinf=0, neginf=0)
        return bool(factorize(np.column_stack([jacobian, np.ones(len(few))]))[2][-1])

    def problem(self, method: Method, exact: Floats | None = None) -> tuple[Sample, Terms, Start]:
        """The model as estimation takes it, with any added constant after g's parameters."""
        sample, terms, start = super().problem(method, exact)
        if not getattr(method, "adds_constant", False):
            return sample, terms, start
        bounds = self.limits and (np.r_[self.limits[0], -np.inf], np.r_[self.limits[1], np.inf])
        hint, exact = (None if beta is None else np.r_[beta, 0.0] for beta in (start.hint, exact))
        return (
            replace(sample, g=Shifted(self.g, terms.size), bounds=bounds),
            replace(terms, size=terms.size + 1),
            replace(start, hint=hint, exact=exact),
        )

    def solver_names(self, g: MeanFunction) -> list[str]:
        """Name the parameters of the mean function that the solver was given."""
        return self.layout.names + ["the intercepts"] * isinstance(g, Shifted)


def _read_method(quantiles: Any, weights: Any) -> CompositeQuantiles:
    if isinstance(quantiles, Integral):
        count = arguments.count(quantiles, "quantiles", 1)
        quantiles = np.arange(1, min(count, MAX_QUANTILES + 1) + 1) / (count + 1)
    levels = finite_numbers(quantiles, "quantiles")
    order = np.argsort(levels)
    if not 0 < len(levels) <= MAX_QUANTILES:
        raise ValueError(f"quantiles must hold from 1 to {MAX_QUANTILES} levels.")
    if not (np.diff(np.r_[0, levels[order], 1]) > 1e-6).all():
        raise ValueError(f"quantiles must be distinct and between 0 and 1, not {quantiles!r}.")
    if isinstance(weights, str):
        if arguments.choice(weights, "quantile_weights", ["optimal", "equal"]) == "optimal":
            return CompositeQuantiles(tuple(levels[order].tolist()), None)
        weights = np.ones(len(levels))
    weights = finite_numbers(weights, "quantile_weights")
    if len(weights) != len(levels) or not (weights > 0).all():
        raise ValueError(f"quantile_weights must hold {len(levels)} positive numbers.")
    return CompositeQuantiles(tuple(levels[order].tolist()), tuple(weights[order].tolist()))
