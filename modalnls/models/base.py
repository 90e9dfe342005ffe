"""What every model shares: its data, its names, and the way a fit is handed back."""

import inspect
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from os import PathLike
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.model import Model
from tqdm import tqdm

from modalnls._typing import Floats, Mask
from modalnls.data.dataset import Dataset, Rows
from modalnls.data.parameters import Layout
from modalnls.estimation.methods import LeastSquares, Method, ModalRegression
from modalnls.estimation.penalties import as_penalty
from modalnls.estimation.procedure import STAGES, Settings
from modalnls.estimation.sample import Sample
from modalnls.estimation.scale import find_mass_point
from modalnls.functions.base import MeanFunction
from modalnls.inference.dependence import Clusters
from modalnls.inference.sandwich import CovarianceType
from modalnls.results import arguments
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
    formula: str | None = None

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

    def relabelled(self: AnyModel, index: pd.Index, used: Mask, labelled: bool) -> AnyModel:
        """Return a copy whose rows are the `used` ones of a table with this index."""
        model, table = copy(self), self.dataset.rows.table
        if table is not None:
            table = table.set_axis(np.flatnonzero(used)).reindex(range(len(used))).set_axis(index)
        model.dataset = replace(self.dataset, rows=Rows(index, used, labelled, table))
        model._label(self.layout, self.k_constant)
        return model

    def without_data(self: AnyModel) -> AnyModel:
        """Return a copy that can predict, but holds none of the rows."""
        model = copy(self)
        model.dataset = self.dataset.emptied()
        model._label(self.layout, self.k_constant)
        return model

    def save_results(self, results: Fitted, path: str | PathLike[str]) -> None:
        """Write a fit of this model to a file."""
        # Loading builds models, so that module imports this one.
        from modalnls.models.storage import save

        save(results, path)

    def encode(self, exog: Any) -> tuple[Floats, Rows]:
        """Return X for the complete rows of new data, or for the model's own rows if None."""
        data = self.dataset
        if exog is not None:
            return data.encoder.encode(exog)
        return data.X, Rows(data.rows.labels, np.ones(len(data.y), dtype=bool), data.rows.labelled)

    def evaluate(self, g: MeanFunction, beta: Floats, exog: Any) -> Any:
        """Return g for each row of `exog`, with NaN for an incomplete one."""
        X, rows = self.encode(exog)
        values = np.full(len(rows.used), np.nan)
        with np.errstate(all="ignore"):
            values[rows.used] = g.value(X, beta)
        return pd.Series(values, rows.index) if rows.labelled else values

    def solver_names(self, g: MeanFunction) -> list[str]:
        """Name the parameters of the mean function that the solver was given."""
        return self.layout.names

    def sample(self, g: MeanFunction, method: Method) -> Sample:
        """The model's rows, as estimation takes them."""
        data = self.dataset
        precision = np.ones(len(data.y)) if data.weights is None else np.sqrt(data.weights)
        mass = None if isinstance(method, LeastSquares) else find_mass_point(data.y)
        return Sample(g, data.y, data.X, precision, None, mass and mass[0])


def read_settings(
    method: Method, penalty: Any, alpha: Any, criterion: Any, standardize: Any, kind: CovarianceType
) -> Settings:
    """Check the arguments of `fit` that steer selection."""
    level = arguments.number_or(alpha, "alpha", ["auto"], zero=True)
    return Settings(
        method,
        as_penalty(penalty),
        None if isinstance(level, str) else level,
        arguments.choice(criterion, "criterion", arguments.CRITERIA),
        arguments.flag(standardize, "standardize"),
        kind.dependence,
        kind.dependence.codes[0] if isinstance(kind.dependence, Clusters) else None,
    )


def modal_method(bandwidth: Any, spread: Any) -> ModalRegression:
    """Check the arguments of `fit` that belong to the modal loss."""
    width = arguments.number_or(bandwidth, "bandwidth", ["auto", "mode"])
    spread = arguments.choice(spread, "spread", ["auto", "constant", "varying"])
    if spread == "varying" and not isinstance(width, str):
        raise ValueError('A numeric bandwidth means a constant spread, not spread="varying".')
    return ModalRegression(width, spread)


@contextmanager
def watched(settings: Settings, progress: Any) -> Iterator[Settings]:
    """Silence numpy's warnings during a fit and, on request, show which stage it has reached."""
    with np.errstate(all="ignore"):
        if not arguments.flag(progress, "progress"):
            yield settings
            return
        layout = "{desc} |{bar:20}| {elapsed}"
        with tqdm(desc=STAGES[0], total=len(STAGES), leave=False, bar_format=layout) as bar:

            def announce(stage: str) -> None:
                bar.n = STAGES.index(stage)
                bar.set_description_str(stage)

            yield replace(settings, announce=announce)


def hand_back(results: Fitted, stacklevel: int) -> ResultsWrapper:
    """Give the fit's warnings, as if from the user's call, and label its arrays."""
    for finding in results.findings:
        warnings.warn(finding, stacklevel=stacklevel + 1)
    return ResultsWrapper(results)
