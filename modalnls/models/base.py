"""What the three parametric models share: the constructor, formulas, and the run of a fit."""

import inspect
import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from os import PathLike
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from statsmodels.base.model import Model

from modalnls._typing import Floats, Indices, Mask
from modalnls.data.arrays import read_arrays
from modalnls.data.dataset import Dataset, Rows
from modalnls.data.design import Design
from modalnls.data.formula import Arithmetic, FormulaEncoder, as_frame, read_formula
from modalnls.data.parameters import Layout, by_name, penalized_by_default
from modalnls.data.scope import Scope
from modalnls.data.syntax import cut_blocks, split_formula
from modalnls.estimation.methods import LeastSquares, Method, Start
from modalnls.estimation.penalties import as_penalty
from modalnls.estimation.procedure import Estimate, Settings, estimate
from modalnls.estimation.sample import Sample
from modalnls.estimation.scale import find_mass_point
from modalnls.estimation.start import UndefinedError
from modalnls.estimation.terms import Terms
from modalnls.exceptions import FormulaError, listing
from modalnls.functions.base import MeanFunction, Restricted
from modalnls.functions.index import linear
from modalnls.functions.user import UserFunction
from modalnls.inference.dependence import Clusters
from modalnls.models import assembly
from modalnls.results import arguments
from modalnls.results.base import Results, ResultsWrapper

AnyModel = TypeVar("AnyModel", bound="PenalizedModel")


def callers_names(depth: int = 2) -> Mapping[str, Any]:
    """The variables of the code `depth` calls up."""
    frame = inspect.currentframe()
    for _ in range(depth):
        frame = frame and frame.f_back
    return ChainMap(dict(frame.f_locals), frame.f_globals) if frame else {}


class PenalizedModel(Model):
    """A mean function on data, with the parameters that selection may drop.

    Parameters
    ----------
    endog : array_like, shape (n,)
        The response.
    exog : array_like, shape (n, p)
        The columns. No constant is added.
    g : mean function or callable
        A built-in, or `g(X, beta)` returning n values. X is a two-dimensional array, often a
        subset of the rows, so each row's value must depend on that row alone.
    jac : callable, optional
        `jac(X, beta)`, the derivatives of a callable g, with a column for each parameter.
    start : sequence or dict, optional
        A hint to the search; a dict also names the parameters. A callable without it has one
        parameter for each column.
    bounds : dict, optional
        `{name: (low, high)}`, with None for an open side.
    penalized, unpenalized : list of str, optional
        Parameters or terms. By default, a parameter is penalized if it belongs to a column that
        varies. `penalized` replaces that set, and `unpenalized` takes from it.
    focus : list of str, optional
        The terms whose effect is the question. They are never dropped, and the controls that
        predict them are kept too (double selection), so that their intervals hold.
    weights : array_like or str, optional
        Precision weights as in WLS, or their column's name. Rows with weight 0 are dropped.
    missing : {"raise", "drop"}
        What to do with incomplete rows.
    """

    title = "Penalized Regression Results"
    formula: str | None = None
    #: For the model of a `refit()`, the one that it was cut from.
    unrestricted: "PenalizedModel | None" = None

    def __init__(
        self,
        endog: Any,
        exog: Any,
        g: Any = linear,
        *,
        jac: Any = None,
        start: Any = None,
        bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        penalized: Sequence[str] | None = None,
        unpenalized: Sequence[str] | None = None,
        focus: Sequence[str] | None = None,
        weights: Any = None,
        missing: str = "raise",
    ) -> None:
        from_formula = isinstance(endog, Dataset)
        data = endog if from_formula else read_arrays(endog, exog, weights, missing)
        function, parameters = assembly.mean_function(g, jac, start, data, from_formula)
        layout = Layout.of(parameters, data)
        self.dataset: Dataset = data
        self.weights = data.weights
        self.limits = layout.bounds(bounds)
        chosen = penalized_by_default(parameters, data.X)
        self.intercepts = ~chosen & np.array([p.column is not None for p in parameters])
        if penalized is not None:
            chosen = layout.mask(penalized, "penalized")
        if unpenalized is not None:
            exempt = layout.mask(unpenalized, "unpenalized")
            if penalized is not None and (both := np.flatnonzero(chosen & exempt)).size:
                names = listing(repr(layout.names[j]) for j in both)
                raise ValueError(f"{names} is in both penalized and unpenalized.")
            chosen = chosen & ~exempt
        in_focus = layout.mask(() if focus is None else focus, "focus")
        self.terms = assembly.penalized_terms(layout, chosen & ~in_focus, in_focus, self.limits)
        self.parameters = parameters
        zeros = np.zeros(len(parameters))
        with np.errstate(all="ignore"):
            self.hint = None if start is None else layout.vector(start, "start", zeros)
            self.g: MeanFunction = assembly.checked(
                function, data, zeros if self.hint is None else self.hint
            )
        self._label(layout)

    def _label(self, layout: Layout) -> None:
        """Give statsmodels the arrays and names that its results and tables look for."""
        data, self.layout = self.dataset, layout
        endog, exog = data.y, data.X
        if data.rows.labelled:
            endog = pd.Series(endog, data.rows.labels, name=data.response, copy=False)
            exog = pd.DataFrame(exog, data.rows.labels, data.columns, copy=False)
        super().__init__(endog, exog, hasconst=False)
        self.data.ynames, self.data.xnames = data.response, layout.names
        self.data.param_names = layout.names
        self.k_constant = int(self.intercepts.any())

    @classmethod
    def from_formula(
        cls: type[AnyModel],
        formula: str,
        data: Any,
        g: Any = None,
        *,
        start: Any = None,
        weights: Any = None,
        missing: str = "drop",
        namespace: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> AnyModel:
        """Create the model from a formula and a table.

        Parameters
        ----------
        formula : str
            With `g`, patsy terms whose design matrix g receives. With `start` or a block
            `{xb: terms}`, arithmetic on columns and parameters. With none of them, a linear model.
        data : DataFrame or dict
            The columns.
        g, start, weights, missing, **options
            As in the constructor, except that incomplete rows are dropped by default.
        namespace : dict, optional
            The functions and constants that patsy terms may use; by default, the caller's.
        """
        left, right = split_formula(formula)
        table = as_frame(data)
        namespace = callers_names() if namespace is None else namespace
        scope, text = Scope(table, namespace), f"{left} ~ {right}"
        if (call := assembly.spelled(right, namespace)) and (g is None or g is call[0]):
            g, right = call
        expression, blocks = (right, {}) if g is not None else cut_blocks(right)
        if g is None and (blocks or start is not None):
            named = by_name({} if start is None else start, "start")
            if named is None:
                raise FormulaError(
                    "With a formula and no g, start must be a dict that names the parameters."
                )
            arithmetic = Arithmetic(expression, blocks, list(named), scope)
            dataset = read_formula(left, arithmetic.encoder, table, weights, missing)
            g = arithmetic.function()
        else:
            g = linear if g is None else g
            encoder = FormulaEncoder(
                scope, designs={"": Design(right, scope, getattr(g, "takes_intercept", True))}
            )
            dataset = read_formula(left, encoder, table, weights, missing)
        model = cls(dataset, None, g, start=start, **options)
        model.formula = text
        return model

    def restricted(self: AnyModel, kept: Indices) -> AnyModel:
        """Return this model with the parameters at `kept` alone, none of them penalized."""
        model = copy(self)
        model.g = Restricted(self.g, kept, self.terms.size)
        model.unrestricted = self
        model.terms, model.intercepts = Terms(len(kept)), self.intercepts[kept]
        model.limits = self.limits and (self.limits[0][kept], self.limits[1][kept])
        model.hint = None if self.hint is None else self.hint[kept]
        model._label(self.layout.restricted(kept))
        return model

    def relabelled(self: AnyModel, index: pd.Index, used: Mask, labelled: bool) -> AnyModel:
        """Return a copy whose rows are the `used` ones of a table with this index."""
        model, table = copy(self), self.dataset.rows.table
        if table is not None:
            table = table.set_axis(np.flatnonzero(used)).reindex(range(len(used))).set_axis(index)
        model.dataset = replace(self.dataset, rows=Rows(index, used, labelled, table))
        model._label(self.layout)
        return model

    def without_data(self: AnyModel) -> AnyModel:
        """Return a copy that can predict, but holds none of the rows."""
        model = copy(self)
        model.dataset, model.weights, model.unrestricted = self.dataset.emptied(), None, None
        model._label(self.layout)
        return model

    def save_results(self, results: Results, path: str | PathLike[str]) -> None:
        """Write a fit of this model to a file."""
        # Loading builds models, so that module imports this one.
        from modalnls.models.storage import save

        save(results, path)

    def predict(self, params: Any, exog: Any = None) -> Any:
        """Return g at `params` for `exog`, or for the rows that were fitted."""
        beta = self.layout.vector(params, "params")
        X, rows = self.encode(exog)
        values = np.full(len(rows.used), np.nan)
        with np.errstate(all="ignore"):
            values[rows.used] = self.g.value(X, beta)
        return pd.Series(values, rows.index) if rows.labelled else values

    def encode(self, exog: Any) -> tuple[Floats, Rows]:
        """Return X for the complete rows of new data, or for the model's own rows if None."""
        data = self.dataset
        if exog is not None:
            return data.encoder.encode(exog)
        return data.X, Rows(data.rows.labels, np.ones(len(data.y), dtype=bool), data.rows.labelled)

    def sample(self, method: Method) -> Sample:
        """The model's rows, as estimation takes them."""
        data = self.dataset
        precision = np.ones(len(data.y)) if data.weights is None else np.sqrt(data.weights)
        mass = None if isinstance(method, LeastSquares) else find_mass_point(data.y)
        return Sample(self.g, data.y, data.X, precision, self.limits, mass and mass[0])

    def start(self, exact: Floats | None) -> Start:
        """What the search is told before it begins."""
        return Start(self.hint, exact, list(self.dataset.levels.values()))

    def _fit(
        self,
        method: Method,
        penalty: Any,
        alpha: Any,
        criterion: Any,
        standardize: Any,
        start_params: Any,
        cov_type: Any,
        cov_kwds: Any,
    ) -> ResultsWrapper:
        kind = arguments.covariance_type(cov_type, cov_kwds, self.dataset.rows)
        level = arguments.number_or(alpha, "alpha", ["auto"], zero=True)
        settings = Settings(
            method,
            as_penalty(penalty),
            None if isinstance(level, str) else level,
            arguments.choice(criterion, "criterion", arguments.CRITERIA),
            arguments.flag(standardize, "standardize"),
            kind.dependence,
            kind.dependence.codes[0] if isinstance(kind.dependence, Clusters) else None,
        )
        exact = None if start_params is None else self.layout.vector(start_params, "start_params")
        start = self.start(exact)
        with np.errstate(all="ignore"):
            results = Results(self, self._estimate(start, settings), settings, kind, exact)
        for finding in results.findings:
            warnings.warn(finding, stacklevel=3)
        return ResultsWrapper(results)

    def _estimate(self, start: Start, settings: Settings) -> Estimate:
        data, size, sample = self.dataset, self.terms.size, self.sample(settings.method)
        if len(sample) <= size:
            raise ValueError(f"Too few rows: {len(sample)} are left for {size} parameters.")
        assembly.refuse_collinear(data, self.g.linear_blocks())
        try:
            result = estimate(sample, self.terms, start, settings)
        except UndefinedError:
            raise self._undefined(sample, start) from None
        if isinstance(self.g, UserFunction):
            full = result.pilot or result.fit
            if (verified := self.g.verified(data.X, full.beta)) is not self.g:
                self.g = verified
                return self._estimate(start, settings)
            assembly.refuse_unused(self.g, data.X, full, self.layout.names)
        return result

    def _undefined(self, sample: Sample, start: Start) -> ValueError:
        beta = start.exact
        if beta is None:
            beta = start.guesses(sample, np.arange(self.terms.size), self.terms.size)[0]
        value, jacobian = self.g.linearize(sample.X, sample.clip(beta), np.arange(len(beta)))
        size = np.abs(np.column_stack([value, jacobian])).max(axis=1)
        where = self.dataset.rows.describe(int(np.nan_to_num(size, nan=np.inf).argmax()))
        values = listing(f"{name}={b:g}" for name, b in zip(self.layout.names, beta, strict=True))
        return ValueError(
            f"g or its derivative is not finite in {where} at the start ({values}), and no better "
            "start was found. Check that row's values, or give another start."
        )
