"""What the models with a given mean function share: the constructor, formulas, and the fit."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.data.arrays import read_arrays
from modalnls.data.dataset import Dataset
from modalnls.data.design import Design
from modalnls.data.formula import Arithmetic, FormulaEncoder, as_frame, read_formula
from modalnls.data.parameters import Layout, by_name, penalized_by_default
from modalnls.data.scope import Scope
from modalnls.data.syntax import cut_blocks, split_formula
from modalnls.estimation.forward import is_wide
from modalnls.estimation.methods import Method, Start
from modalnls.estimation.procedure import STAGES, Estimate, Settings, estimate
from modalnls.estimation.sample import Sample
from modalnls.estimation.start import UndefinedError
from modalnls.estimation.terms import Terms
from modalnls.estimation.untested import refuse_too_wide
from modalnls.exceptions import FormulaError, listing
from modalnls.functions.base import MeanFunction, Restricted
from modalnls.functions.index import linear
from modalnls.functions.user import UserFunction
from modalnls.models import assembly
from modalnls.models.base import DataModel, formula_names, hand_back, read_settings, watched
from modalnls.results import arguments
from modalnls.results.base import Results
from modalnls.results.fitted import Record, ResultsWrapper

AnyModel = TypeVar("AnyModel", bound="PenalizedModel")


class PenalizedModel(DataModel):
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

    results_class: type[Results] = Results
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
        self.dataset = data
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
        self._label(layout, int(self.intercepts.any()))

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
        subset: Any = None,
        drop_cols: Sequence[str] | None = None,
        namespace: Mapping[str, Any] | None = None,
        eval_env: Any = None,
        **options: Any,
    ) -> AnyModel:
        """Create the model from a formula and a table.

        Parameters
        ----------
        formula : str
            With `g`, patsy terms whose design matrix g receives. With `start` or a block
            `{xb: terms}`, arithmetic on columns and parameters. With none of them, a linear model.
        data : DataFrame or dict
            The columns: a pandas, polars or Arrow table. An index's named levels count as columns.
        g, start, weights, missing, **options
            As in the constructor, except that incomplete rows are dropped by default.
        subset : array_like, optional
            The rows to use, as a mask or as labels: `data.loc[subset]`.
        drop_cols : list of str, optional
            Columns of the design matrix to leave out.
        namespace : dict, optional
            The functions and constants that patsy terms may use; by default, the caller's.
        eval_env : int or patsy.EvalEnvironment, optional
            statsmodels' way to give the namespace: a depth in the call stack, or -1 for none.
        """
        left, right = split_formula(formula)
        namespace = formula_names(namespace, eval_env)
        scope, text = Scope(as_frame(data, subset), namespace), f"{left} ~ {right}"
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
            dataset = read_formula(left, arithmetic.encoder, weights, missing, drop_cols)
            g = arithmetic.function()
        else:
            g = linear if g is None else g
            encoder = FormulaEncoder(
                scope, designs={"": Design(right, scope, getattr(g, "takes_intercept", True))}
            )
            dataset = read_formula(left, encoder, weights, missing, drop_cols)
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
        model._label(self.layout.restricted(kept), int(model.intercepts.any()))
        return model

    def without_data(self: AnyModel) -> AnyModel:
        """Return a copy that can predict, but holds none of the rows."""
        model = DataModel.without_data(self)
        model.unrestricted = None
        return model

    def predict(self, params: Any, exog: Any = None) -> Any:
        """Return g at `params` for `exog`, or for the rows that were fitted."""
        return self.evaluate(self.g, self.layout.vector(params, "params"), exog)

    def problem(self, method: Method, exact: Floats | None = None) -> tuple[Sample, Terms, Start]:
        """The model as estimation takes it."""
        sample = replace(self.sample(self.g, method), bounds=self.limits)
        return sample, self.terms, Start(self.hint, exact, list(self.dataset.levels.values()))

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
        progress: Any,
    ) -> ResultsWrapper:
        kind = arguments.covariance_type(cov_type, cov_kwds, self.dataset.rows)
        settings = read_settings(method, penalty, alpha, criterion, standardize, kind)
        exact = None if start_params is None else self.layout.vector(start_params, "start_params")
        with watched(settings, progress) as running:
            found = self._estimate(exact, running)
            running.announce(STAGES[-1])
            record = Record.of(found, settings, kind, exact)
        return hand_back(self.results_class(self, record), 3)

    def _estimate(self, exact: Floats | None, settings: Settings) -> Estimate:
        data, (sample, terms, start) = self.dataset, self.problem(settings.method, exact)
        if len(sample) > terms.size:
            for block in self.g.linear_blocks():
                assembly.refuse_collinear(data.X[:, block], data.columns[block])
        elif settings.penalty is None or not is_wide(len(sample), terms):
            raise ValueError(f"Too few rows: {len(sample)} are left for {terms.size} parameters.")
        if settings.alpha is None and len(sample) <= terms.size + 1:
            refuse_too_wide(len(sample), terms)
        try:
            result = estimate(sample, terms, start, settings)
        except UndefinedError:
            raise self._undefined(sample, start, terms.size) from None
        if isinstance(self.g, UserFunction):
            full = result.pilot or result.fit
            if (verified := self.g.verified(data.X, full.beta[: self.terms.size])) is not self.g:
                self.g = verified
                return self._estimate(exact, settings)
            assembly.refuse_unused(sample.g, data.X, full, self.layout.names)
        return result

    def _undefined(self, sample: Sample, start: Start, size: int) -> ValueError:
        beta = start.exact
        if beta is None:
            beta = start.guesses(sample, np.arange(size), size)[0]
        value, jacobian = sample.g.linearize(sample.X, sample.clip(beta), np.arange(len(beta)))
        worst = np.abs(np.column_stack([value, jacobian])).max(axis=1)
        where = self.dataset.rows.describe(int(np.nan_to_num(worst, nan=np.inf).argmax()))
        values = listing(f"{name}={b:g}" for name, b in zip(self.layout.names, beta, strict=False))
        return ValueError(
            f"g or its derivative is not finite in {where} at the start ({values}), and no better "
            "start was found. Check that row's values, or give another start."
        )
