"""What every model shares: its data, its names, and the way a fit is handed back."""

import inspect
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.model import Model
from tqdm import tqdm

from modalnls._typing import Floats
from modalnls.core.penalties import as_penalty
from modalnls.core.problem import Problem
from modalnls.core.rows import Rows
from modalnls.data.dataset import Dataset
from modalnls.data.parameters import Layout
from modalnls.data.rows import UserRows
from modalnls.estimators.base import MOST_LEVELS, Estimator, Start
from modalnls.estimators.modal.estimator import ModalRegression
from modalnls.estimators.procedure import STAGES, Estimate, Options, Procedure
from modalnls.functions.base import MeanFunction
from modalnls.inference.sandwich import Covariance
from modalnls.postfit import arguments
from modalnls.postfit.dependence import covariance_type
from modalnls.postfit.record import Record, full_covariance
from modalnls.results.fitted import Fitted, ResultsWrapper

AnyModel = TypeVar("AnyModel", bound="DataModel")


def formula_names(namespace: Mapping[str, Any] | None, eval_env: Any) -> Mapping[str, Any]:
    """The variables that a formula may use; by default, those of `from_formula`'s caller."""
    if namespace is not None:
        if eval_env is not None:
            raise ValueError("Pass namespace or eval_env, not both.")
        return namespace
    if isinstance(eval_env, patsy.EvalEnvironment):
        return eval_env.namespace
    if isinstance(eval_env, Mapping):
        return eval_env
    if eval_env is not None and not (isinstance(eval_env, int) and eval_env >= -1):
        raise TypeError(f"eval_env must be a depth, -1 or an EvalEnvironment, not {eval_env!r}.")
    depth, frame, names = eval_env or 0, inspect.currentframe(), []
    # statsmodels documents the caller as depth 0 but counts it as 1, so both frames are searched.
    for level in range(-2, depth + 1):
        if frame is None:
            break
        if level >= max(depth - 1, 0):
            names += [dict(frame.f_locals), frame.f_globals]
        frame = frame.f_back
    return ChainMap(*names)


class DataModel(Model):
    """A statsmodels model on a checked `Dataset`."""

    title: str
    dataset: Dataset
    results_class: type[Fitted]
    formula: str | None = None
    #: For the model of a `refit()`, the one that it was cut from.
    unrestricted: "DataModel | None" = None

    def _label(self, layout: Layout, constants: int) -> None:
        """Give statsmodels the arrays and names that its results and tables look for."""
        data, self.layout = self.dataset, layout
        endog, exog = data.y, data.X
        if data.rows.labelled:
            endog = pd.Series(endog, data.rows.labels, name=data.response, copy=False)
            exog = pd.DataFrame(exog, data.rows.labels, data.columns, copy=False)
        super().__init__(endog, exog, hasconst=False)
        self.data.ynames, self.data.xnames = data.response, layout.names
        self.data.param_names = layout.names
        self.k_constant, self.weights = constants, data.weights

    def relabelled(self: AnyModel, rows: UserRows) -> AnyModel:
        """Return a copy whose rows are the used ones of `rows`."""
        model, table = copy(self), self.dataset.rows.table
        if table is not None:
            table = table.set_axis(np.flatnonzero(rows.used)).reindex(range(len(rows.used)))
            rows = replace(rows, table=table.set_axis(rows.index))
        model.dataset = replace(self.dataset, rows=rows)
        model._label(self.layout, self.k_constant)
        return model

    def without_data(self: AnyModel) -> AnyModel:
        """Return a copy that can predict, but holds none of the rows."""
        model = copy(self)
        model.dataset, model.unrestricted = self.dataset.emptied(), None
        model._label(self.layout, self.k_constant)
        return model

    def procedure(self, options: Options) -> Procedure:
        """Return the model as estimation takes it."""
        raise NotImplementedError

    def record(
        self, procedure: Procedure, estimate: Estimate, known: Covariance | None = None
    ) -> Record:
        """Join an estimate with this model's data, and with its covariance."""
        data, fit = self.dataset, estimate.fit
        typical = (
            1.0
            if data.weights is None or procedure.options.sampling
            else float(np.median(data.weights))
        )
        found = known or full_covariance(estimate, procedure)
        names = self._solver_names(fit.problem.g)
        return Record(data, self.layout, names, procedure, estimate, found, typical)

    def results(self, record: Record) -> Fitted:
        """Present a record."""
        return self.results_class(self, record)

    def _solver_names(self, g: MeanFunction) -> list[str]:
        return self.layout.names

    def _start(self, size: int) -> Start:
        terms = self.dataset.terms
        lone = {f: t.positions.tolist() for t in terms if len(t.factors) == 1 for f in t.factors}
        large = [term for term in terms if term.coding and len(term.coding[0]) > MOST_LEVELS]
        # Products and powers depend on origins and coding, so their variables stand in for them.
        stand_ins = {
            j: [k for factor in term.made_of for k in lone[factor]]
            for term in terms
            for j in term.positions.tolist()
            if term.made_of
        }
        if self.dataset.instruments:
            stand_ins |= {j: [] for j in self.dataset.instruments.endogenous.tolist()}
        # With a dummy for every level the first says nothing new, nor does a second set of them.
        seen = set()
        for term in (t for t in terms if t.coding and len(t.coding[0]) == len(t.positions)):
            spare = term.positions[: None if term.aliases[-1] in seen else 1]
            stand_ins |= {j: [] for j in spare.tolist()}
            seen.add(term.aliases[-1])
        # An offset has no coefficient for a far row to move, and a row's number is no variable.
        numbers = [len(self.dataset.columns)] * bool(self.dataset.series)
        stand_ins |= {j: [] for j in (*self.dataset.offsets, *numbers)}
        return Start(
            size,
            categorical=[j for term in terms if term.coding for j in term.positions],
            ignored={j: [] for term in large for j in term.positions.tolist()} | stand_ins,
        )

    def _problem(self, g: MeanFunction, options: Options) -> Problem:
        data, X = self.dataset, self.dataset.encode(None)[0]
        if options.sampling and data.weights is not None:
            return Problem(g, Rows.of(data.y, X)).counted(data.weights)
        return Problem(g, Rows.of(data.y, X, data.weights))

    def _options(self, estimator: Estimator, given: Mapping[str, Any]) -> Options:
        """Check the arguments that every `fit` shares, which are `given` by their names."""
        alpha = arguments.number_or(given["alpha"], "alpha", ["auto"], zero=True)
        start = given["start_params"]
        return Options(
            estimator,
            as_penalty(given["penalty"]),
            None if isinstance(alpha, str) else alpha,
            arguments.choice(given["criterion"], "criterion", arguments.CRITERIA),
            arguments.flag(given.get("standardize", True), "standardize"),
            covariance_type(given["cov_type"], given["cov_kwds"], self.dataset, estimator),
            None if start is None else self._read_start(start),
            allowance=arguments.flag(given["allowance"], "allowance"),
            sampling=self.dataset.sampling,
        )

    def _read_start(self, start_params: Any) -> Floats:
        return self.layout.vector(start_params, "start_params")

    def _run(self, options: Options) -> tuple[Procedure, Estimate]:
        procedure = self.procedure(options)
        return procedure, procedure.run()

    def _check_response(self, estimator: Estimator) -> None:
        data = self.dataset
        if not (estimator.drawn_to_mass_point and Rows.of(data.y, data.X).has_no_mode):
            return
        binary, call = len(np.unique(data.y)) == 2, "PenalizedNLS(...).fit()"
        if data.y.min() >= 0:
            call = 'PenalizedNLS(..., g=expmodel).fit(variance="poisson")'
        if binary and data.y.min() >= 0 and data.y.max() <= 1:
            call = 'PenalizedNLS(..., g=LinkModel(scipy.special.expit)).fit(variance="binomial")'
        raise ValueError(
            f"{data.response} {'has only two values' if binary else 'is mostly a single value'}, "
            f"so its mode and quantiles say nothing useful. For effects on its mean, use {call}."
        )

    def _fit(self, options: Options, progress: Any) -> ResultsWrapper:
        """Estimate, and give the fit's warnings as if from the user's call."""
        with np.errstate(all="ignore"), _stages(arguments.flag(progress, "progress")) as announce:
            self._check_response(options.estimator)
            procedure, estimate = self._run(replace(options, announce=announce))
            announce(STAGES[-1])
            results = self.results(self.record(replace(procedure, options=options), estimate))
        for finding in results.findings:
            warnings.warn(finding, stacklevel=3)
        return ResultsWrapper(results)


def either_weights(weights: Any, sampling_weights: Any) -> Any:
    """Return the weights of whichever kind was given."""
    if weights is not None and sampling_weights is not None:
        raise ValueError("Pass weights or sampling_weights, not both.")
    return sampling_weights if weights is None else weights


def modal_estimator(bandwidth: Any, spread: Any) -> ModalRegression:
    """Check the arguments of `fit` that belong to the modal loss."""
    width = arguments.number_or(bandwidth, "bandwidth", ["auto", "mode"])
    spread = arguments.choice(spread, "spread", ["auto", "constant", "varying"])
    if spread == "varying" and not isinstance(width, str):
        raise ValueError('A numeric bandwidth means a constant spread, not spread="varying".')
    return ModalRegression(width, spread)


@contextmanager
def _stages(shown: bool) -> Iterator[Callable[[str], object]]:
    """Yield the function that shows which stage a fit has reached."""
    if not shown:
        yield str
        return
    layout = "{desc} |{bar:20}| {elapsed}"
    with tqdm(desc=STAGES[0], total=len(STAGES), leave=False, bar_format=layout) as bar:

        def announce(stage: str) -> None:
            bar.n = STAGES.index(stage)
            bar.set_description_str(stage)

        yield announce
