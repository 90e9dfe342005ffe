"""Reads a file: builds its model again, and attaches the fitted numbers. It never refits."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from modalnls import exceptions
from modalnls._typing import Mask
from modalnls.core.fit import Fit
from modalnls.core.objective import Objective
from modalnls.core.penalties import Penalty
from modalnls.core.problem import Problem
from modalnls.core.solver import Solution
from modalnls.data.dataset import Offset, WholeSeries
from modalnls.data.factors import MAX_FACTORS, Labels
from modalnls.data.formula.design import MAX_COLUMNS
from modalnls.data.formula.scope import Untrusted
from modalnls.data.formula.syntax import split_absorbed, split_formula
from modalnls.data.rows import UserRows
from modalnls.estimators.modal.spread import COLUMNS, Spread
from modalnls.estimators.procedure import Estimate, Options
from modalnls.functions.absorbed import Absorbed
from modalnls.inference.equations import Equations
from modalnls.postfit.outliers import residual_outliers
from modalnls.results.fitted import Fitted, ResultsWrapper
from modalnls.storage import archive, version_1, version_2, version_3, version_4, version_5
from modalnls.storage.cost import refuse_costly
from modalnls.storage.models import MODELS
from modalnls.storage.parts import check, unpack
from modalnls.storage.writing import FORMAT, VERSION

#: For each earlier format, what restates its documents in the next.
_UPGRADES = {
    1: version_1.upgrade,
    2: version_2.upgrade,
    3: version_3.upgrade,
    4: version_4.upgrade,
    5: version_5.upgrade,
}


class _SavedRows(UserRows):
    """Rows whose dropped labels are unknown: in `index`, each repeats the label of a used row."""

    @property
    def _alone(self) -> UserRows:
        return UserRows.every(self.labels, self.labelled)

    @property
    def known_index(self) -> pd.Index:
        return self.index if self.used.all() else pd.RangeIndex(len(self.used))

    def describe(self, position: int) -> str:
        return UserRows.describe(self._alone if self.labels.is_unique else self, position)

    def align(self, values: Any, name: str) -> pd.Series:
        if not (self.labelled and isinstance(values, pd.Series | pd.DataFrame)):
            return super().align(values, name)
        if len(values) == len(self.used) and values.index[self.used].equals(self.labels):
            values = values[self.used]
        return self._alone.align(values, name)


def load(
    path: str | PathLike[str],
    g: Any = None,
    *,
    jac: Any = None,
    penalty: Penalty | None = None,
    namespace: Mapping[str, Any] | None = None,
    trusted: bool = False,
) -> ResultsWrapper:
    """Read a fit that `save` wrote. Code is never stored, so your own is passed again.

    Parameters
    ----------
    path : str or path
    g, jac : callable, optional
        The model's, if g was not a built-in or a formula. It must reproduce the saved fit.
    penalty : Penalty, optional
        Your own penalty, if the fit had one; only the bootstrap needs it.
    namespace : dict, optional
        Your own functions that the formula calls.
    trusted : bool
        Whether the file's formula may run any Python code. By default it is held to arithmetic,
        known functions and `namespace`, and to work that is sure to be small.

    Returns
    -------
    Results
    """
    document = _read(path)
    try:
        while document["version"] < VERSION:
            document = _UPGRADES[document["version"]](document)
        model = _build(document, g, jac, namespace or {}, trusted)
        if found := unpack(document["data"]["separation"]):
            model = model.separated(found)
        for kept in document["restrictions"]:
            check(np.ndim(kept) == 1 and len(kept) <= model.terms.size, "a restriction")
            model = model.restricted(kept)
        return ResultsWrapper(_attach(model, document["fit"], penalty, document["narrowed"]))
    except (LookupError, AttributeError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from error


def _read(path: str | PathLike[str]) -> dict[str, Any]:
    try:
        document = archive.read(path)
        kind, version = document["format"], int(document["version"])
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:
        raise ValueError(f"{path} is damaged, or is not a fit saved by modalnls.") from error
    if kind != FORMAT:
        raise ValueError(f"{path} is not a fit saved by modalnls.")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer modalnls; this one reads up to "
            f"{VERSION}. Upgrade modalnls."
        )
    return document


def _build(
    document: dict[str, Any], g: Any, jac: Any, namespace: Mapping[str, Any], trusted: bool
) -> Any:
    data, (cls, family) = document["data"], MODELS[document["model"]["kind"]]
    described, used = family(document["model"]), data["used"]
    check(used.dtype == bool and used.ndim == 1, "the list of rows")
    check(np.shape(data["separated"]) in ((), used.shape), "the list of rows")
    keywords = {"weights": data["weights"], **described.keywords(g, jac, "formula" in data)}
    labels = dict(data["absorbed"]["labels"]) if data["absorbed"] else {}
    check(all(column.shape == (used.sum(),) for column in labels.values()), "a factor")
    if labels:
        check(len(factors := data["absorbed"]["factors"]) <= MAX_FACTORS, "the list of factors")
        keywords["absorb"] = Labels({k: v.rename(k) for k, v in labels.items()}, factors)
    if offset := data["offset"] and Offset(data["offset"][0], dict(data["offset"][1])):
        keywords["offset"] = offset.values
    if series := data["series"] and WholeSeries(*data["series"]):
        check(series.X.ndim == 2 and series.used.shape == (used.sum(),), "the series")
        keywords["whole_series"] = series
    if "formula" in data:
        columns = labels | dict(data["table"])
        check(all(column.shape == (used.sum(),) for column in columns.values()), "a column")
        names = {"pd": pd, "pandas": pd, **dict(data["constants"]), **namespace}
        left, right = split_formula(data["formula"])
        right, factors = split_absorbed(right) if labels else (right, [])
        if factors:
            del keywords["absorb"]
        if not trusted:
            term_lists = described.term_lists(right, keywords.get("g"), names)
            refuse_costly(left, term_lists, names | columns)
            names = Untrusted(names)
        keywords |= {"drop_cols": data["drop_cols"], "namespace": names}
        table = pd.DataFrame(columns, pd.RangeIndex(used.sum()))
        model = cls.from_formula(data["formula"], table, **keywords)
    else:
        y, X = pd.Series(data["y"], name=data["response"]), data["X"]
        exog = X if data["columns"] is None else pd.DataFrame(X, columns=data["columns"])
        if own := data["instruments"]:
            table = pd.DataFrame(own["values"], columns=own["names"])
            keywords |= {"endogenous": own["endogenous"], "instruments": table}
        model = cls(y, *described.tables(exog), **keywords)
    if model.layout.names != (saved := described.names()):
        raise ValueError(f"The rebuilt model has the parameters {model.layout.names}, not {saved}.")
    model.origin = document["model"].get("origin")
    check(model.origin is None or np.shape(model.origin) == (2,), "the origin")
    model.dataset = replace(
        model.dataset,
        weights_name=data["weights name"],
        offset=offset,
        sampling=data["sampling"],
        separated=data["separated"],
    )
    if labels:
        absorbed = replace(model.dataset.absorbed, dropped=data["absorbed"]["dropped"])
        model.dataset = replace(model.dataset, absorbed=absorbed)
    if len(index := data["index"]) == len(used):
        return model.relabelled(UserRows(index, used, data["labelled"]))
    check(len(index) == used.sum(), "the index")
    repeated = index[np.maximum(used.cumsum() - 1, 0)]
    return model.relabelled(_SavedRows(repeated, used, data["labelled"]))


def _attach(model: Any, saved: dict[str, Any], penalty: Penalty | None, narrowed: bool) -> Fitted:
    options = Options(
        estimator=unpack(saved["method"]),
        penalty=penalty or unpack(saved["penalty"]),
        alpha=saved["given alpha"],
        criterion=saved["criterion"],
        standardize=saved["standardize"],
        cov_type=unpack(saved["cov type"]),
        start_params=saved["start params"],
        knots=saved["given knots"],
        allowance=saved["allowance"],
        sampling=saved["sampling"],
    )
    procedure, (added, dropped, controls) = model.procedure(options), map(tuple, saved["changes"])
    _check_covariance(saved, procedure.problem)
    trace, selection = saved["path"] and partial(unpack, saved["path"]), None
    if kind := unpack(saved["path's cov type"]):
        _check_codes(kind, procedure.problem)
        selection = replace(procedure, options=replace(options, cov_type=kind))
        trace = selection.traced
    _check_codes(options.cov_type, procedure.problem)
    estimate = Estimate(
        fit=_fit(procedure.problem, saved),
        shrunk=saved["shrunk"],
        alpha=saved["alpha"],
        trace=trace,
        selection=selection,
        penalized=partial(np.asarray, saved["params penalized"]),
        added=added,
        dropped=dropped,
        controls=controls,
        untested=tuple(saved["untested"]),
        doubts=tuple(saved["doubts"]),
        curvature=saved["penalty's curvature"],
    )
    covariance, controlled = unpack(saved["covariance"]), None
    if (fitted := saved["fitted with controls"]) is not None:
        check(np.shape(fitted) == estimate.fit.kept.shape, "fitted")
        expansion = estimate.fit.solution.expansion._replace(fitted=fitted[estimate.fit.kept])
        controlled = replace(
            estimate.fit, solution=estimate.fit.solution._replace(expansion=expansion)
        )
        vars(controlled)["fitted"] = fitted
    if options.cov_type.meat_df < np.inf:
        # The degrees of freedom of dependent rows follow from the saved rows and fit.
        with np.errstate(all="ignore"):
            freedom = options.cov_type.variance(Equations.of(estimate.fit, covariance.estimated))[1]
        covariance = replace(covariance, freedom=freedom)
    record = model.record(procedure, estimate, covariance)
    errors, weight = unpack(saved["errors"]), saved["typical weight"]
    record = replace(
        record,
        typical_weight=weight,
        known_errors=errors,
        controlled=controlled,
        controls=saved["controls"],
        known_outliers=_outliers(saved["outliers"], controlled or estimate.fit, options),
        profiled=saved["profiled"],
        symmetric_bands=saved["symmetric bands"],
    )
    results: Fitted = model.narrowed(record) if narrowed else model.results(record)
    warned = [(name, text) for name, text in saved["warnings"] if name.endswith("Warning")]
    results.findings = [getattr(exceptions, name)(text) for name, text in warned]
    results.default_tests = {j: unpack(test) for j, test in saved["default tests"]}
    return results


@np.errstate(all="ignore")
def _outliers(saved: Any, fit: Fit, options: Options) -> Mask:
    """Return the saved outliers. Before format 5 a file has none, but the name of its rule."""
    if not isinstance(saved, str):
        check(np.shape(saved) == fit.kept.shape, "outliers")
        return np.asarray(saved, dtype=bool)
    if saved == "format 1":
        return version_1.least_squares_outliers(fit)
    return residual_outliers(fit, options.estimator)


def _fit(problem: Problem, saved: dict[str, Any]) -> Fit:
    _check_sizes(saved, problem)
    beta, free, kept, rows = saved["params"], saved["selected"], saved["kept rows"], problem.rows
    problem = replace(problem, g=unpack(saved["splines"]) or problem.g)
    if isinstance(g := problem.g, Absorbed):
        levels, slopes, variances = saved["effects"]
        check(
            (levels.shape, slopes.shape, variances.shape)
            == (g.levels.shape, g.slopes.shape, g.levels.shape),
            "the effects",
        )
        problem = replace(problem, g=replace(g, levels=levels, slopes=slopes, variances=variances))
    loss, spread = unpack(saved["loss"]), unpack(saved["spread"])
    with np.errstate(all="ignore"):
        problem = problem.with_spread(rows.root_weights / saved["precision"], saved["multiplier"])
        slack = 1e-9 * np.median(np.abs(rows.y))
        fitted = problem.fitted(beta)
        expected = fitted if saved["fitted"] is None else saved["fitted"]
        if not np.allclose(fitted, expected, 1e-7, slack, equal_nan=True):
            raise ValueError("g does not reproduce the saved fit. Pass the function that it used.")
        expansion = Objective(problem.subset(kept), loss).expand(beta, free)
    solution = Solution(problem.subset(kept), expansion, saved["converged"])
    return Fit(
        problem, kept, loss, free, solution, saved["scale"], spread, saved["leverage weights"]
    )


def _check_sizes(saved: dict[str, Any], problem: Problem) -> None:
    """Refuse numbers whose products would be far larger than the data."""
    for name in ("kept rows", "precision"):
        check(np.shape(saved[name]) == problem.rows.y.shape, name)
    for name in ("fitted", "multiplier", "leverage weights"):
        check(np.shape(saved[name]) in ((), problem.rows.y.shape), name)
    if isinstance(spread := unpack(saved["spread"]), Spread):
        check(len(spread.active) <= min(len(problem), 2 * MAX_COLUMNS) + COLUMNS, "the spread")
    beta, free = saved["params"], saved["selected"]
    check(beta.ndim == free.ndim == 1 and np.ndim(saved["scale"]) == 0, "the estimate")
    check(len(np.unique(free)) == len(free) and saved["kept rows"].dtype == bool, "selected")
    if (splines := unpack(saved["splines"])) is not None:
        check(max(splines.width, splines.size) <= min(len(beta), MAX_COLUMNS), "the splines")
        check(len(splines.masses) == len(splines.varying_columns), "the splines")


def _check_covariance(saved: dict[str, Any], problem: Problem) -> None:
    size, covariance = len(saved["params"]), saved["covariance"]
    check(len(covariance["unidentified"]) == len(covariance["allowance"]) == size, "the covariance")
    width = max(
        len(saved["selected"]), covariance["root"].shape[1], covariance["allowance"].shape[1]
    )
    check(np.ndim(covariance["dropped"]) == np.ndim(covariance["twins"]) == 1, "the covariance")
    check(size * width <= 2 * problem.rows.X.size + MAX_COLUMNS**2, "the covariance")


def _check_codes(kind: Any, problem: Problem) -> None:
    """Sums are taken by these numbers, so none may ask for a long array."""
    for name in ("codes", "periods", "units", "maxlags"):
        check(np.max(getattr(kind, name, 0)) < len(problem), "the covariance type")
    strata = getattr(kind, "strata", [0])
    check(np.max(strata) < len(strata), "the covariance type")
