"""What the models with a given mean function share: the constructor, formulas, and the fit."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.core.dummies import Dummies
from modalnls.core.terms import Terms
from modalnls.data.arrays import read_arrays, read_instrumented
from modalnls.data.dataset import Dataset, Separation
from modalnls.data.formula.encoder import as_frame
from modalnls.data.formula.syntax import split_formula
from modalnls.data.panel import read_panel, with_offset
from modalnls.data.parameters import Layout, read_fixed
from modalnls.data.tables import select_rows
from modalnls.estimators.descent import UndefinedError
from modalnls.estimators.procedure import Estimate, Options, Procedure
from modalnls.exceptions import IdentificationError, listing
from modalnls.functions.absorbed import Absorbed
from modalnls.functions.base import MeanFunction, Parameter, take_columns
from modalnls.functions.index import IndexFunction, linear
from modalnls.functions.user import UserFunction
from modalnls.models import assembly
from modalnls.models.base import DataModel, either_weights, formula_names
from modalnls.models.callables import user_function
from modalnls.models.formula import FormulaReader, refuse_unknown_keywords
from modalnls.models.normalized import ces_origin, normalized
from modalnls.models.separation import describe_separation
from modalnls.postfit.profiles.refits import running_off
from modalnls.postfit.record import Record
from modalnls.postfit.refits import narrowed
from modalnls.results.base import Results
from modalnls.results.fitted import Fitted
from modalnls.selection.untested import refuse_too_wide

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
        subset of the rows, so each row's value must depend on that row alone. A function with
        other than two required arguments is called as `curve_fit` does, `g(x, a, b)`.
    jac : callable, optional
        The derivatives of a callable g, with its arguments, and a column for each parameter.
    start : sequence or dict, optional
        A hint to the search; a dict also names the parameters. Without it, `g(X, beta)` has one
        parameter for each column. The search keeps a callable's parameters to these signs.
    bounds : dict, optional
        `{name: (low, high)}`, with None for an open side.
    fixed : dict, optional
        `{name: value}`, for parameters that are held, and not estimated.
    penalized, unpenalized : list of str, optional
        Parameters or terms. By default, the coefficients of columns that vary are penalized, and a
        curve's own parameters are not. `penalized` replaces that set, and `unpenalized` takes
        from it.
    focus : list of str, optional
        The terms whose effect is the question. They are never dropped, and the controls that
        predict them are kept too (double selection), so that their intervals hold.
    weights : array_like or str, optional
        Weights as in WLS, or their column's name. Rows with weight 0 are dropped. They multiply
        each row's score. For a survey's weights, use `sampling_weights`.
    sampling_weights : array_like or str, optional
        Inverse probabilities of inclusion. The fit estimates the whole population's.
    offset, exposure : array_like or str, optional
        Values, or their column's name. The offset, and the logarithm of the exposure, are added to
        g's linear index with the coefficient 1.
    whole_series : bool
        Whether a callable g needs all the rows in their order, as an ODE or a recursive lag does.
    absorb : array_like, or a list of them, optional
        The labels of factors whose fixed effects are absorbed, inside the index of `linear`,
        `expmodel` or a `LinkModel`. Names of columns or index levels work too, as does "a:b".
    endogenous : list of str or int, optional
        The names or positions of the columns of `exog` that are instrumented.
    instruments : array_like, shape (n, L), optional
        Their excluded instruments. The other columns of `exog` instrument themselves.
    missing : {"raise", "drop"}
        What to do with incomplete rows.
    """

    results_class: type[Results] = Results
    #: Whether the model's estimators can absorb effects and take instruments.
    absorbs = False
    #: For a model without its separated rows: the one with them, and what was found there.
    separation: "tuple[PenalizedModel, Separation] | None" = None

    def __init__(
        self,
        endog: Any,
        exog: Any,
        g: Any = linear,
        *,
        jac: Any = None,
        start: Any = None,
        bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        fixed: Mapping[str, float] | None = None,
        penalized: Sequence[str] | None = None,
        unpenalized: Sequence[str] | None = None,
        focus: Sequence[str] | None = None,
        weights: Any = None,
        sampling_weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        whole_series: bool = False,
        absorb: Any = None,
        endogenous: Any = None,
        instruments: Any = None,
        missing: str = "raise",
    ) -> None:
        self._check_absorbing(absorb, g)
        weights = either_weights(weights, sampling_weights)
        read = partial(read_arrays, endog, exog, weights, missing, "exog")
        if endogenous is not None or instruments is not None:
            read = partial(
                read_instrumented, endog, exog, endogenous, instruments, weights, missing
            )
        read = partial(with_offset, read, {"offset": offset, "exposure": exposure}, missing)
        data = replace(read_panel(read, absorb, missing, g), sampling=sampling_weights is not None)
        data = assembly.with_whole_series(data, g, whole_series, exog)
        self._build(data, g, start, jac, bounds, fixed, penalized, unpenalized, focus)

    @classmethod
    def _check_absorbing(cls, absorb: Any, g: Any) -> None:
        if absorb is not None and not (cls.absorbs and isinstance(g, IndexFunction)):
            raise ValueError(
                "Effects can be absorbed by PenalizedModalNLS and PenalizedNLS, with g=linear, "
                "expmodel or LinkModel(link). Otherwise write each factor as a term, C(firm)."
            )

    def _build(
        self,
        data: Dataset,
        g: Any,
        start: Any,
        jac: Any = None,
        bounds: Any = None,
        fixed: Any = None,
        penalized: Any = None,
        unpenalized: Any = None,
        focus: Any = None,
    ) -> None:
        self.g, parameters, hint, data = self._mean_function(data, g, jac, start)
        layout, self.fixed = Layout.of(parameters, data), read_fixed(fixed)
        self.dataset, self.parameters = data, parameters
        self.limits = layout.bounds(bounds, self.fixed)
        self.bounded, held = layout.mask(bounds or (), "bounds"), layout.mask(self.fixed, "fixed")
        self.hint = None if hint is None else layout.vector(hint, "start", np.zeros(len(held)))
        self.has_start = start is not None
        chosen = np.array([p.is_coefficient for p in parameters], bool)
        if (
            isinstance(self.g, UserFunction)
            and self.hint is not None
            and (self.has_start or data.series)
        ):
            self.g.signs = np.where(chosen | self.bounded | held, 0.0, self.hint)
        chosen &= ~layout.intercepts
        if penalized is not None:
            chosen = layout.mask(penalized, "penalized")
        if unpenalized is not None:
            exempt = layout.mask(unpenalized, "unpenalized")
            if penalized is not None and (both := np.flatnonzero(chosen & exempt)).size:
                names = listing(repr(layout.names[j]) for j in both)
                raise ValueError(f"{names} is in both penalized and unpenalized.")
            chosen = chosen & ~exempt
        if data.instruments is not None:
            if not self.absorbs:
                raise ValueError("Instruments work in PenalizedModalNLS and PenalizedNLS.")
            chosen = chosen & ~assembly.endogenous(parameters, data)
        in_focus = layout.mask(() if focus is None else focus, "focus")
        if clash := layout.named(in_focus & held):
            raise ValueError(f"{listing(map(repr, clash))} is both fixed and in focus.")
        terms = assembly.penalized_terms(layout, chosen & ~in_focus & ~held, in_focus, self.limits)
        self.terms = replace(terms, fixed=tuple(np.flatnonzero(held).tolist()))
        self.origin = ces_origin(self.g, data, self.terms, self.limits)
        self._label(layout, int((layout.intercepts & ~held).any()))

    @np.errstate(all="ignore")
    def _mean_function(
        self, data: Dataset, g: Any, jac: Any, start: Any
    ) -> tuple[MeanFunction, list[Parameter], Any, Dataset]:
        """Return g as the solver takes it, its parameters, its start, and the data to fit."""
        if not callable(g):
            raise TypeError(
                f"g must be a mean function, such as expmodel, or a callable, not {g!r}."
            )
        if jac is not None and (isinstance(g, MeanFunction) or not callable(jac)):
            raise TypeError("jac must be a callable, and goes with a callable g alone.")
        assembly.check_offset(g, data)
        if isinstance(g, UserFunction) or not isinstance(g, MeanFunction):
            g, start = user_function(g, jac, start, data, self.formula is not None)
            return g, g.listed, start, data
        if data.absorbed is None:
            return *assembly.mean_function(g, start, data), start, data
        g, data = assembly.absorbing(g, data)
        return g, g.parameters(data.columns), start, data

    @classmethod
    def from_formula(
        cls: type[AnyModel],
        formula: str,
        data: Any,
        g: Any = None,
        *,
        start: Any = None,
        weights: Any = None,
        sampling_weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        whole_series: bool = False,
        absorb: Any = None,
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
            In arithmetic, `Vm[state]` is a parameter for each level. Among terms, `offset(x)` has
            the coefficient 1.
            Factors to absorb follow a bar: `y ~ x | firm + industry:year`. Instruments go in
            brackets: `y ~ x + [d ~ z1 + z2]`, or after arithmetic, `y ~ a * d**b + [d ~ z1 + z2]`.
        data : DataFrame or dict
            The columns: a pandas, polars or Arrow table. An index's named levels count as columns.
        g, start, weights, sampling_weights, offset, exposure, whole_series, absorb, **options
            As in the constructor.
        missing : {"drop", "raise"}
            Here incomplete rows are dropped by default.
        subset : array_like, optional
            The rows to use, as a mask or as labels: `data.loc[subset]`.
        drop_cols : list of str, optional
            Columns of the design matrix to leave out.
        namespace : dict, optional
            The functions and constants that patsy terms may use; by default, the caller's.
        eval_env : int or patsy.EvalEnvironment, optional
            statsmodels' way to give the namespace: a depth in the call stack, or -1 for none.
        """
        refuse_unknown_keywords(options, cls.from_formula)
        left, right = split_formula(formula)
        if whole_series and subset is not None:
            raise ValueError(
                "subset would cut rows out of the whole series. Give those rows a weight of 0, or "
                "shorten the table yourself."
            )
        whole = as_frame(data)
        reader = FormulaReader(
            select_rows(whole, subset),
            formula_names(namespace, eval_env),
            either_weights(weights, sampling_weights),
            missing,
            drop_cols,
        )
        absorb = reader.parse(left, right, g, start, options.get("fixed"), absorb)
        cls._check_absorbing(absorb, reader.g)
        read = partial(with_offset, reader.read, {"offset": offset, "exposure": exposure}, missing)
        dataset = read_panel(read, absorb, missing, reader.g)
        dataset = assembly.with_whole_series(dataset, reader.g, whole_series, reader.table)
        model = cls.__new__(cls)
        model.formula = f"{left} ~ {right}"
        model._build(
            dataset.drawn_from(whole, sampling_weights is not None), reader.g, start, **options
        )
        return model

    def restricted(self: AnyModel, kept: Indices) -> AnyModel:
        """Return this model with the parameters at `kept` alone, none of them penalized."""
        model = copy(self)
        model.g = self.g.restricted(kept, self.terms.size)
        model.unrestricted = self
        held = np.flatnonzero(np.isin(kept, self.terms.fixed))
        model.terms, layout = Terms(len(kept), fixed=tuple(held)), self.layout.restricted(kept)
        model.limits = self.limits and (self.limits[0][kept], self.limits[1][kept])
        model.hint = None if self.hint is None else self.hint[kept]
        model._label(layout, int(np.delete(layout.intercepts, held).any()))
        return model

    def separated(self: AnyModel, found: Separation) -> AnyModel:
        """Return this model without the separated rows, and with the spare parameters held.

        They are held far out, so that those rows are still predicted at their limits.
        """
        model, terms = copy(self), self.terms
        model.separation = self, found
        infinite = tuple(self.layout.names[j] for j in found.infinite)
        warning = describe_separation(self.dataset, found.rows, infinite)
        data = replace(self.dataset.without(found), infinite=infinite, separation_warning=warning)
        model.dataset = data
        if (
            isinstance(g := self.g, Absorbed)
            and (factors := data.absorbed)
            and self.dataset.absorbed
        ):
            g = Absorbed.of(g.inner, g.columns, factors.sizes, factors.rank, g.offsets)
            levels = np.zeros(sum(factors.sizes))
            levels[factors.places] = found.effects[self.dataset.absorbed.places[:, found.kept]]
            model.g = replace(g, levels=Dummies(factors.places, factors.sizes).with_average(levels))
        lower, upper = np.array(self.limits or np.outer([-np.inf, np.inf], np.ones(terms.size)))
        model.hint = found.move + (0.0 if self.hint is None else self.hint)
        lower[found.held] = upper[found.held] = model.hint[found.held]
        model.limits = lower, upper
        terms = replace(terms, focus=tuple(j for j in terms.focus if j not in found.infinite))
        model.terms = terms.without(terms.closed(terms.within(found.infinite)))
        model._label(self.layout, self.k_constant)
        return model

    def without_data(self: AnyModel) -> AnyModel:
        model = super().without_data()
        model.g = self.g.without_rows()
        model.separation = None
        return model

    def narrowed(self, whole: Record) -> Fitted:
        """Present an unpenalized record as that of a model with its selected parameters alone."""
        free = whole.fit.selected
        model = self.restricted(free[free < self.terms.size])
        procedure = model.procedure(whole.options)
        estimate = narrowed(whole, procedure)
        record = model.record(
            procedure, estimate, whole.narrowed_covariance(procedure, estimate.fit)
        )
        return model.results(replace(record, whole=whole, profiled=whole.profiled))

    def predict(self, params: Any, exog: Any = None) -> Any:
        """Return g at `params` for `exog`, or for the rows that were fitted."""
        if self.dataset.absorbed is not None:
            raise ValueError("The absorbed effects are not among params. Use the result's predict.")
        return self.dataset.evaluate(self.g, self.layout.vector(params, "params"), exog)

    def _read_start(self, start_params: Any) -> Floats:
        """A fixed parameter need not be named."""
        default = np.full(self.terms.size, np.nan)
        default[list(self.terms.fixed)] = 0.0
        beta = self.layout.vector(start_params, "start_params", default)
        return np.where(default == 0, self.limits[0], beta) if self.limits else beta

    def procedure(self, options: Options) -> Procedure:
        start = replace(self._start(self.terms.size), hint=self.hint, exact=options.start_params)
        problem = replace(self._problem(self.g, options), bounds=self.limits)
        if self.dataset.instruments:
            problem = assembly.instrumented(problem, start, self.dataset, self.parameters)
        procedure = Procedure(
            problem, replace(self.terms, fixed=tuple(problem.fixed)), start, options
        )
        return procedure if self.origin is None else normalized(procedure, self.origin)

    def _run(self, options: Options) -> tuple[Procedure, Estimate]:
        # What the separated rows alone determine is no fault of the model.
        whole = self.separation[0] if self.separation else self
        data, procedure = whole.dataset, self.procedure(options)
        n, terms = len(data.y), procedure.terms
        if not (procedure if whole is self else whole.procedure(options)).is_feasible():
            effects = f" and {whole.g.absorbed_df} absorbed effects" * bool(self.g.absorbed_df)
            raise ValueError(f"Too few rows: {n} are left for {terms.size} parameters{effects}.")
        parameters = whole.g.parameters(data.columns)
        estimated = {p.column for j, p in enumerate(parameters) if j not in whole.terms.fixed}
        for block in self.g.linear_blocks() if n > terms.size else []:
            own = np.array([j for j in range(len(data.columns))[block] if j in estimated], int)
            assembly.refuse_collinear(take_columns(data.X, own), [data.columns[j] for j in own])
        if options.alpha is not None and data.instruments:
            raise ValueError(
                'With instruments, alpha cannot be a number. Use "auto", or penalty=None.'
            )
        if options.alpha is None and n <= terms.size + 1:
            refuse_too_wide(n, terms)
        try:
            result = procedure.run()
        except UndefinedError:
            raise self._undefined(procedure) from None
        except np.linalg.LinAlgError as error:
            if data.instruments is None:
                raise
            raise IdentificationError(
                "The moments have no finite solution, so the instruments are too weak for this "
                "curve. A linear g would still give Anderson and Rubin's interval."
            ) from error
        if isinstance(self.g, UserFunction):
            full = result.pilot or result.fit
            if (verified := self.g.verified(data.X, full.beta[: self.terms.size])) is not self.g:
                self.g = verified
                return self._run(options)
            assembly.refuse_unused(
                procedure.problem.g, procedure.problem.rows.X, full, self.layout.names
            )
        return procedure, self._with_runaways(procedure, result)

    def _with_runaways(self, procedure: Procedure, estimate: Estimate) -> Estimate:
        """Find the named parameters that run off to infinity. Such a fit has not converged."""
        fit, parameters = estimate.fit, self.g.parameters(self.dataset.columns)
        named = np.intersect1d(fit.free, np.flatnonzero([not p.is_coefficient for p in parameters]))
        if not len(named) or fit.moments or procedure.options.estimator.is_exact(fit):
            return estimate
        if not (
            found := running_off(fit, procedure.start.guesses(fit.problem, fit.free)[0], named)
        ):
            return estimate
        fit = replace(fit, solution=fit.solution._replace(converged=False))
        return replace(estimate, fit=fit, running_off=tuple(found))

    def _undefined(self, procedure: Procedure) -> ValueError:
        problem, start, every = procedure.problem, procedure.start, np.arange(procedure.terms.size)
        beta = start.guesses(problem, every)[0] if start.exact is None else start.exact
        value, jacobian = problem.g.linearize(problem.rows.X, problem.clip(beta), every)
        worst = np.abs(np.column_stack([value, jacobian])).max(axis=1)
        where = self.dataset.rows.describe(int(np.nan_to_num(worst, nan=np.inf).argmax()))
        values = listing(f"{name}={b:g}" for name, b in zip(self.layout.names, beta, strict=False))
        return ValueError(
            f"g or its derivative is not finite in {where} at the start ({values}), and no better "
            "start was found. Check that row's values, or give another start."
        )
