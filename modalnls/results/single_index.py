"""The results of the single-index varying-coefficient model."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from statsmodels.regression._prediction import PredictionResults

from modalnls._typing import Floats
from modalnls.data.parameters import finite_numbers
from modalnls.estimation.single_index import Structure, fit_index, spline_of, with_knots
from modalnls.estimation.solver import LOOSE
from modalnls.exceptions import (
    ExtrapolationWarning,
    IdentificationWarning,
    ModalNLSWarning,
    listing,
)
from modalnls.functions.splines import VaryingCoefficients
from modalnls.inference.resampling import Estimator
from modalnls.inference.sandwich import Covariance, covariance, factorize
from modalnls.results import plots, prediction
from modalnls.results.diagnosis import diagnose
from modalnls.results.estimates import UNSEEN, Reported
from modalnls.results.fitted import Fitted, Record
from modalnls.results.render import Table, number
from modalnls.results.summary import (
    Report,
    fit_facts,
    fit_notes,
    model_facts,
    shrinkage_notes,
    untested_notes,
    warning_notes,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from modalnls.models.single_index import PenalizedSIVC

# Bands come from a fit with this many more knots, whose bias is small beside its variance.
_EXTRA_KNOTS = 2
_DOUBTS = {
    "no index": (
        "No index is identified: coefficients that vary fit no better than constant ones, so the "
        "direction is arbitrary. A linear model describes these data."
    ),
    "leftover": (
        "The residuals still vary along another direction, so one index does not describe the "
        "data and this direction may be wrong."
    ),
    "ambiguous": "A clearly different direction fits about as well, so this one may be wrong.",
}


@dataclass(frozen=True)
class _IndexEstimator(Estimator):
    structure: Structure
    reference: Floats

    def run(self) -> tuple[Floats, Floats] | None:
        fit = fit_index(self.sample, self.structure, self.start, self.settings).estimate.fit
        if not fit.solution.converged:
            return None
        g = spline_of(fit)
        beta = g.in_users_units(fit.beta)[0]
        # The sign rule could flip a draw whose first variable differs.
        sign = np.sign((beta * g.spread**2) @ self.reference) or 1.0
        return sign * beta + 0.0, np.concatenate(g.masks(fit.free)).astype(float)


class IndexResults(Fitted):
    """The results of `PenalizedSIVC`. `params`, `bse` and `selected` are those of the index.

    The index is u = params' x, in the columns' own units; params has length 1, and its first
    entry that is not zero is positive.

    Attributes
    ----------
    selected_functions : array_like of bool
        For each varying column, whether its function was kept.
    index_values : array_like
        u for each row.
    index_range : tuple of float
        The range of u among the rows that the fit did not reject.
    knots : int
        The number of interior knots.
    """

    model: "PenalizedSIVC"

    def __init__(self, model: "PenalizedSIVC", record: Record) -> None:
        super().__init__(model, record)
        self.spline: VaryingCoefficients = spline_of(self.fit)
        self.knots, self.function_names = len(self.spline.breaks) - 2, model.varying.names
        self._functions = self.spline.masks(self.fit.free)[1]
        _, self._offset, self._stretch = self.spline.in_users_units(self.fit.beta)
        self.index_values = model.dataset.X[:, model.index.columns] @ self.params
        seen = self.index_values[self.weights >= min(0.01, self.weights.max())]
        self.index_range = float(seen.min()), float(seen.max())

    def _reported(self, record: Record) -> Reported:
        fit, g = record.estimate.fit, spline_of(record.estimate.fit)
        selected = g.masks(fit.free)[0]
        root = g.beta_jacobian(fit.beta) @ record.covariance.full_root[: g.first]
        lost = "no index" in record.doubts or record.covariance.unidentified[: g.first].any()
        alone = {
            "is the only index variable, so its coefficient is 1": selected & (selected.sum() == 1)
        }
        alone[UNSEEN] = selected & record.covariance.unseen[: g.first].any()
        beta = g.in_users_units(fit.beta)[0]
        return Reported(beta, root, record.covariance.df, selected, selected & lost, alone)

    @property
    def params_penalized(self) -> Floats:
        """The index of the penalized solution at `alpha`."""
        return self.spline.in_users_units(self.penalized.beta)[0]

    @property
    def selected_functions(self) -> Any:
        labelled = self.model.dataset.rows.labelled
        return (
            pd.Series(self._functions, self.function_names) if labelled else self._functions.copy()
        )

    def _table(self, values: Floats, u: Floats) -> Any:
        if not self.model.dataset.rows.labelled:
            return values
        return pd.DataFrame(values, pd.Index(u, name="index"), self.function_names)

    def _warn_outside(self, u: Floats) -> None:
        low, high = self.index_range
        slack = 1e-9 * (high - low)
        if outside := int(((u < low - slack) | (u > high + slack)).sum()):
            warnings.warn(
                f"{outside} of {len(u)} values of the index lie outside its fitted range, "
                f"{low:.4g} to {high:.4g}; the functions are continued in straight lines there.",
                ExtrapolationWarning,
                stacklevel=4,
            )

    def _read_index(self, u: Any) -> Floats:
        values = finite_numbers(u, "u")
        self._warn_outside(values)
        return values

    def function_values(self, u: Floats) -> Floats:
        """The functions at `u`, as an array and without checks."""
        basis = self.spline.basis(self._offset + self._stretch * u)[0]
        return basis @ self.spline.coefficients(self.fit.beta).T

    def coefficient_functions(self, u: Any) -> Any:
        """Return the functions at these values of the index, with a column for each."""
        values = self._read_index(u)
        return self._table(self.function_values(values), values)

    @cached_property
    def _flexible(self) -> tuple[VaryingCoefficients, Floats, Covariance]:
        self._require_data()
        roomy = len(self.fit.free) + _EXTRA_KNOTS * self._functions.sum() < self.fit.kept.sum() / 2
        with np.errstate(all="ignore"):
            fit = (
                with_knots(self.fit, self.knots + _EXTRA_KNOTS, LOOSE / 100) if roomy else self.fit
            )
            return spline_of(fit), fit.beta, covariance(fit, self.kind)

    def band_limits(self, u: Floats, alpha: float) -> tuple[Floats, Floats]:
        """The bands at `u`, as arrays and without checks."""
        g, theta, spread = self._flexible
        flip = np.sign(g.direction(theta) @ self.spline.direction(self.fit.beta))
        basis = g.basis(flip * (self._offset + self._stretch * u))[0]
        roots = spread.full_root[g.first :].reshape(len(self.function_names), g.width, -1)
        half = self.quantile(alpha) * np.linalg.norm(basis @ roots, axis=2).T
        half[:, spread.unidentified[g.first :].reshape(-1, g.width).any(axis=1)] = np.nan
        centre = basis @ g.coefficients(theta).T
        return centre - half, centre + half

    def function_bands(self, u: Any, alpha: float = 0.05) -> tuple[Any, Any]:
        """Return the lower and the upper pointwise band, each shaped like `coefficient_functions`.

        They come from a refit with two more knots, so they need not be centred on the estimate.
        """
        values = self._read_index(u)
        lower, upper = self.band_limits(values, alpha)
        return self._table(lower, values), self._table(upper, values)

    def _new_rows(self, exog: Any, varying: Any, index: Any) -> Any:
        exog = self.model.new_table(index if exog is None else exog, varying)
        if exog is not None:
            self._warn_outside(
                self.model.encode(exog)[0][:, self.model.index.columns] @ self.params
            )
        return exog

    def predict(self, exog: Any = None, varying: Any = None, *, index: Any = None) -> Any:
        """Return the fit for a table with all the variables, or for new `index` and `varying`."""
        return self.model.evaluate(self.spline, self.fit.beta, self._new_rows(exog, varying, index))

    def get_prediction(
        self, exog: Any = None, varying: Any = None, *, index: Any = None, weights: Any = None
    ) -> PredictionResults:
        """Predict as `predict` does, with confidence bands and prediction intervals."""
        return prediction.predict(self, self._new_rows(exog, varying, index), weights)

    def plot_functions(self, alpha: float = 0.05) -> "Figure":
        """Plot each kept function with its pointwise band, over a rug of the index."""
        self._require_data()
        kept = np.flatnonzero(self._functions)
        if not len(kept):
            raise ValueError("No function was kept, so there is nothing to plot.")
        low, high = self.index_range
        rug = np.sort(self.index_values[(low <= self.index_values) & (self.index_values <= high)])
        grid = np.linspace(rug[len(rug) // 200], rug[-1 - len(rug) // 200], 200)
        curves = [self.function_values(grid), *self.band_limits(grid, alpha)]
        names = [self.function_names[k] for k in kept]
        return plots.plot_curves(names, grid, [table[:, kept] for table in curves], rug)

    def remove_data(self) -> None:
        """Let go of every row. Estimates, functions, bands and new predictions remain."""
        g, theta, spread = self._flexible
        super().remove_data()
        self._flexible = g, theta, replace(spread, leverage=np.zeros(0))
        self.index_values = np.zeros(0)

    def estimator(self) -> Estimator:
        """What the bootstrap repeats."""
        sample, start = self.model.problem(self.settings.method, self.record.start_params)
        structure = replace(self.model.structure, knots=self.record.knots)
        return _IndexEstimator(sample, start, self.settings, structure, self.params)

    def _diagnose(self) -> list[ModalNLSWarning]:
        doubts = self.record.doubts[:1]
        return diagnose(
            self, [*(IdentificationWarning(_DOUBTS[d]) for d in doubts), *self._entangled()]
        )

    def _entangled(self) -> Iterator[ModalNLSWarning]:
        names = np.array(self.function_names, dtype=object)
        z = self.model.dataset.X[:, self.spline.varying_columns]
        tangled = factorize(np.column_stack([z, self.index_values]))[2]
        constant = factorize(np.column_stack([z, np.ones(len(z))]))[2]
        if tangled[-1] and constant[-1]:
            yield IdentificationWarning(
                f"The index is a combination of the varying columns {listing(names[tangled[:-1]])}"
                ", so their functions and the constant's are not separately identified: a straight "
                "line can move between them. Take one of these columns out of the varying part."
            )
        elif (lost := self.covariance.unidentified).any() and not self.record.doubts:
            which = dict.fromkeys(np.array(self.model.solver_names(self.spline))[lost])
            yield IdentificationWarning(f"{listing(which)}: not separately identified.")

    def _report(self) -> Report:
        kept = [
            ("Index variables kept:", f"{self.selected.sum()} of {len(self.selected)}"),
            ("Functions kept:", f"{self._functions.sum()} of {len(self._functions)}"),
        ]
        left = model_facts(self, ("Interior knots:", str(self.knots)), kept)
        notes = [*warning_notes(self), *self._selection_notes(), *fit_notes(self)]
        quartiles = np.quantile(self.index_values, [0.1, 0.5, 0.9])
        rows = [
            [
                "function of the index, at",
                *(f"{p}% ({number(u)})" for p, u in zip((10, 50, 90), quartiles, strict=True)),
            ]
        ]
        for k in np.flatnonzero(self._functions):
            rows.append(
                [self.function_names[k], *map(number, self.function_values(quartiles)[:, k])]
            )
        return Report(left, fit_facts(self), notes, {}, (Table(rows),))

    def _selection_notes(self) -> Iterator[str]:
        yield "The coefficients form the index. They have length 1 and start positive."
        yield from untested_notes(self)
        if self.was_penalized:
            for label, names, kept in (
                ("Dropped from the index", self.names, self.selected),
                ("Dropped functions", self.function_names, self._functions),
            ):
                yield f"{label}: {listing(np.array(names)[~kept], 40) or 'none'}."
            yield from shrinkage_notes(self)
            yield "Intervals and p-values take the selected model as given."
