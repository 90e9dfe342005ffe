"""The results of the single-index varying-coefficient model."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from statsmodels.regression._prediction import PredictionResults

from modalnls._typing import Floats
from modalnls.data.parameters import finite_numbers
from modalnls.estimators.single_index.procedure import spline_of
from modalnls.exceptions import ExtrapolationWarning, ModalNLSWarning, listing
from modalnls.postfit import prediction
from modalnls.postfit.record import Record
from modalnls.postfit.single_index import Bands, function_values, index_findings
from modalnls.results import summary
from modalnls.results.fitted import Fitted
from modalnls.results.plots import diagnostics
from modalnls.results.render import Table, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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

    advice = "To keep every term, pass penalty=None."

    def __init__(self, model: Any, record: Record) -> None:
        super().__init__(model, record)
        self.spline, self.function_names = spline_of(record.fit), model.varying.names
        self.knots = len(self.spline.breaks) - 2
        self._functions = self.spline.masks(record.fit.free)[1]
        self.index_values = model.dataset.X[:, model.index.columns] @ self.params
        seen = self.index_values[self.weights >= min(0.01, self.weights.max())]
        self.index_range = float(seen.min()), float(seen.max())

    @property
    def label(self) -> str:
        return f"{super().label}, single index"

    @property
    def _selectable(self) -> list[str]:
        return [*self.names, *self.function_names]

    @property
    def selected_functions(self) -> Any:
        kept = self._functions.copy()
        return pd.Series(kept, self.function_names) if self.reported.labelled else kept

    def _table(self, values: Floats, u: Floats) -> Any:
        if not self.reported.labelled:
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

    def coefficient_functions(self, u: Any) -> Any:
        """Return the functions at these values of the index, with a column for each."""
        values = self._read_index(u)
        return self._table(function_values(self.record, values), values)

    @cached_property
    def _bands(self) -> Bands:
        self._require_data()
        with np.errstate(all="ignore"):
            return Bands.of(self.record)

    def function_bands(self, u: Any, alpha: float = 0.05) -> tuple[Any, Any]:
        """Return the lower and the upper pointwise band, each shaped like `coefficient_functions`.

        They come from a refit with two more knots, so they need not be centred on the estimate.
        """
        values = self._read_index(u)
        lower, upper = self._bands.limits(values, self.quantile(alpha))
        return self._table(lower, values), self._table(upper, values)

    def _new_rows(self, exog: Any, varying: Any, index: Any) -> Any:
        exog = self.model.new_table(index if exog is None else exog, varying)
        if exog is not None:
            X = self.record.data.encode(exog)[0]
            self._warn_outside(X[:, self.model.index.columns] @ self.params)
        return exog

    def predict(self, exog: Any = None, varying: Any = None, *, index: Any = None) -> Any:
        """Return the fit for a table with all the variables, or for new `index` and `varying`."""
        rows = self._new_rows(exog, varying, index)
        return self.record.data.evaluate(self.spline, self.record.fit.beta, rows)

    def get_prediction(
        self, exog: Any = None, varying: Any = None, *, index: Any = None, weights: Any = None
    ) -> PredictionResults:
        """Predict as `predict` does, with confidence bands and prediction intervals."""
        return prediction.predict(self.record, self._new_rows(exog, varying, index), weights)

    def plot_functions(self, alpha: float = 0.05) -> "Figure":
        """Plot each kept function with its pointwise band, over a rug of the index."""
        self._require_data()
        kept = np.flatnonzero(self._functions)
        if not len(kept):
            raise ValueError("No function was kept, so there is nothing to plot.")
        low, high = self.index_range
        rug = np.sort(self.index_values[(low <= self.index_values) & (self.index_values <= high)])
        grid = np.linspace(rug[len(rug) // 200], rug[-1 - len(rug) // 200], 200)
        limits = self._bands.limits(grid, self.quantile(alpha))
        curves = [function_values(self.record, grid), *limits]
        names = [self.function_names[k] for k in kept]
        return diagnostics.plot_curves(names, grid, [table[:, kept] for table in curves], rug)

    def remove_data(self) -> None:
        """Let go of every row. Estimates, functions, bands and new predictions remain."""
        self._bands  # noqa: B018  (computed while the rows are still there)
        super().remove_data()
        self.index_values = np.zeros(0)

    def _own_findings(self) -> Iterable[ModalNLSWarning]:
        return index_findings(self.record, self.index_values, self.function_names)

    def _report(self) -> summary.Report:
        kept = [
            ("Index variables kept:", f"{self.selected.sum()} of {len(self.selected)}"),
            ("Functions kept:", f"{self._functions.sum()} of {len(self._functions)}"),
        ]
        left = summary.model_facts(self, ("Interior knots:", str(self.knots)), kept)
        notes = [*summary.warning_notes(self), *summary.dropped_notes(self)]
        notes += summary.reading_notes(self)
        notes += [*self._selection_notes(), *summary.method_notes(self)]
        points = np.quantile(self.index_values, [0.1, 0.5, 0.9])
        values = function_values(self.record, points)
        places = (f"{p}% ({number(u)})" for p, u in zip((10, 50, 90), points, strict=True))
        rows = [["function of the index, at", *places]]
        for k in np.flatnonzero(self._functions):
            rows.append([self.function_names[k], *map(number, values[:, k])])
        return summary.Report(left, summary.fit_facts(self), notes, {}, (Table(rows),))

    def _selection_notes(self) -> Iterator[str]:
        yield "The coefficients form the index. They have length 1 and start positive."
        yield from summary.untested_notes(self)
        if self.was_penalized:
            for label, names, kept in (
                ("Dropped from the index", self.names, self.selected),
                ("Dropped functions", self.function_names, self._functions),
            ):
                yield f"{label}: {listing(np.array(names)[~kept], 40) or 'none'}."
            if not self.record.options.allowance:
                yield summary.GIVEN
