"""Saving and loading. `docs/saving.rst` describes the format.

A file holds the data that was used, the call that built the model, and every fitted number. Loading
builds the model again and attaches those numbers; it never refits.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from datetime import date, timedelta
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from modalnls import exceptions
from modalnls._typing import Floats, Indices
from modalnls.data import archive
from modalnls.data.arrays import ColumnEncoder
from modalnls.data.cost import refuse_costly
from modalnls.data.dataset import Rows
from modalnls.data.design import MAX_COLUMNS
from modalnls.data.formula import FormulaEncoder
from modalnls.data.scope import UNTYPED, Untrusted
from modalnls.data.syntax import cut_blocks, prepare, split_formula
from modalnls.estimation.losses import Loss, Modal, Squared
from modalnls.estimation.methods import LeastSquares, Method, ModalRegression, Tuned
from modalnls.estimation.penalties import PENALTIES, Penalty
from modalnls.estimation.procedure import Estimate, Penalized, Settings, Trace
from modalnls.estimation.quantiles import CompositeLoss, CompositeQuantiles
from modalnls.estimation.sample import Sample
from modalnls.estimation.solver import Solution
from modalnls.estimation.spread import Spread
from modalnls.functions.base import Restricted
from modalnls.functions.catalogue import BUILT_INS
from modalnls.functions.expression import Expression
from modalnls.functions.splines import VaryingCoefficients
from modalnls.inference.dependence import Autocorrelation, Clusters
from modalnls.inference.sandwich import BlindSpots, Covariance, CovarianceType
from modalnls.models.assembly import spelled
from modalnls.models.base import DataModel
from modalnls.models.least_squares import PenalizedNLS
from modalnls.models.modal import PenalizedModalNLS
from modalnls.models.parametric import PenalizedModel
from modalnls.models.quantiles import MAX_QUANTILES, PenalizedCQR
from modalnls.models.single_index import PenalizedSIVC
from modalnls.results.fitted import Fitted, Record, ResultsWrapper

FORMAT, VERSION = "modalnls results", 2

# The keys of these tables, and the fields listed here, are the format. They outlive any renaming.
_MODELS: dict[str, Any] = {
    "quantiles": PenalizedCQR,
    "single index": PenalizedSIVC,
    "modal": PenalizedModalNLS,
    "least squares": PenalizedNLS,
}
_PARTS: dict[str, tuple[type, tuple[str, ...]]] = {
    "modal regression": (ModalRegression, ("bandwidth", "spread")),
    "least squares": (LeastSquares, ()),
    "modal loss": (Modal, ("bandwidth",)),
    "squared loss": (Squared, ()),
    "composite quantiles": (CompositeQuantiles, ("levels", "weights", "adds_constant")),
    "composite loss": (
        CompositeLoss,
        ("levels", "weights", "offsets", "shares", "smoothing", "unit", "centre", "scale"),
    ),
    "splines": (
        VaryingCoefficients,
        ("index_columns", "varying_columns", "centre", "spread", "masses", "anchor", "breaks"),
    ),
    "spread": (Spread, ("offset", "exponent", "typical", "low", "high", "centre")),
    "clusters": (Clusters, ("codes", "use_correction")),
    "autocorrelation": (Autocorrelation, ("maxlags", "rows", "use_correction")),
    "path": (Trace, ("alphas", "params", "criterion", "converged")),
    "covariance": (
        Covariance,
        (
            "root",
            "xi",
            "omega",
            "df",
            "estimated",
            "unidentified",
            "one_row",
            "leverage",
            "repaired",
        ),
    ),
    "scad": (PENALTIES["scad"], ("a",)),
    "mcp": (PENALTIES["mcp"], ("a",)),
    "lasso": (PENALTIES["lasso"], ()),
    "adaptive lasso": (PENALTIES["adaptive_lasso"], ("gamma",)),
    "bridge": (PENALTIES["bridge"], ("q",)),
}


@dataclass(frozen=True)
class _UnsavedPenalty(Penalty):
    """Stands in for a user's penalty, which only the bootstrap would need."""

    label: str

    def value(self, size: Floats, alpha: Floats) -> Floats:
        raise TypeError(
            f"The penalty {self.label} is not in the file. Pass it to load as penalty=."
        )

    derivative = value

    def __str__(self) -> str:
        return self.label


class _SavedRows(Rows):
    """Rows whose dropped labels are unknown: in `index`, each repeats the label of a used row."""

    @property
    def _alone(self) -> Rows:
        return Rows(self.labels, np.ones(len(self.labels), dtype=bool), self.labelled)

    def describe(self, position: int) -> str:
        return Rows.describe(self._alone if self.labels.is_unique else self, position)

    def align(self, values: Any, name: str) -> pd.Series:
        if not (self.labelled and isinstance(values, pd.Series | pd.DataFrame)):
            return super().align(values, name)
        if len(values) == len(self.used) and values.index[self.used].equals(self.labels):
            values = values[self.used]
        return self._alone.align(values, name)


def _pack(part: Any) -> Any:
    for kind, (cls, names) in _PARTS.items():
        if type(part) is cls:
            return {"kind": kind, **{name: getattr(part, name) for name in names}}
    if isinstance(part, Penalty):
        return {"kind": "user's penalty", "label": str(part)}
    assert part is None, part
    return None


def _unpack(record: dict[str, Any] | None) -> Any:
    if record is None:
        return None
    if record["kind"] == "user's penalty":
        return _UnsavedPenalty(record["label"])
    cls, names = _PARTS[record["kind"]]
    values = [record[name] for name in names]
    if cls not in (Covariance, Trace):
        # Anything else would broadcast against the rows.
        limit = MAX_QUANTILES if cls in (CompositeQuantiles, CompositeLoss) else np.inf
        arrays = [np.asarray(value) for value in values]
        _check(all(a.ndim < 2 + (cls is Clusters) and a.size <= limit for a in arrays), "a part")
    return cls(*(tuple(value) if isinstance(value, list) else value for value in values))


def _check(sound: object, what: str) -> None:
    if not sound:
        raise IndexError(f"{what} has an impossible size")


def save(results: Fitted, path: str | PathLike[str]) -> None:
    """Write a fit to a file."""
    model = results.model
    restrictions: list[Indices] = []
    while isinstance(getattr(model, "g", None), Restricted):
        restrictions.insert(0, model.g.kept)
        model = model.unrestricted
    document = {"format": FORMAT, "version": VERSION, "data": _data(model), "model": _model(model)}
    archive.write(path, {**document, "restrictions": restrictions, "fit": _fit(results)})


def _data(model: DataModel) -> dict[str, Any]:
    data, encoder = model.dataset, model.dataset.encoder
    record = {"index": data.rows.labels, "used": data.rows.used, "labelled": data.rows.labelled}
    record |= {
        "weights": data.weights,
        "weights name": data.weights_name,
        "response": data.response,
    }
    if isinstance(encoder, ColumnEncoder):
        return record | {
            "y": data.y,
            "X": data.X,
            "columns": data.columns if encoder.named else None,
        }
    assert isinstance(encoder, FormulaEncoder)
    constants = [[k, _constant(v)] for k, v in encoder.scope.outside.items() if _is_constant(v)]
    columns = [[name, column] for name, column in data.sources.items()]
    record |= {"formula": model.formula, "drop_cols": encoder.dropped}
    return record | {"table": columns, "constants": constants}


def _is_constant(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_constant(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_constant, value))
    plain = int | float | str | date | timedelta | np.number | np.bool_ | np.datetime64 | None
    return isinstance(value, plain) or (isinstance(value, np.ndarray) and value.dtype != object)


def _constant(value: Any) -> Any:
    if isinstance(value, dict):
        return {"$mapping": [[key, _constant(item)] for key, item in value.items()]}
    return list(map(_constant, value)) if isinstance(value, list | tuple) else value


def _model(model: PenalizedModel | PenalizedSIVC) -> dict[str, Any]:
    if isinstance(model, PenalizedSIVC):
        parts = {"index": model.index.names, "varying": model.varying.names}
        return {"kind": "single index", "index formula": model.index_formula, **parts}
    names, g = model.layout.names, model.g
    built_in = g.name in BUILT_INS and type(BUILT_INS[g.name]) is type(g)
    limits = [] if model.limits is None else list(zip(names, *model.limits, strict=True))
    return {
        "kind": next(kind for kind, cls in _MODELS.items() if isinstance(model, cls)),
        "g": g.name if built_in else "formula" if type(g) is Expression else None,
        "names": names,
        "start": model.hint,
        "named by start": all(p.column is None for p in model.parameters),
        "bounds": limits,
        "penalized": [names[j] for j in np.flatnonzero(model.terms.owner >= 0)],
        "focus": [names[j] for j in model.terms.focus],
    }


def _fit(results: Fitted) -> dict[str, Any]:
    fit, estimate, settings = results.fit, results.estimate, results.settings
    return {
        "params": fit.beta,
        "selected": fit.free,
        "splines": _pack(fit.sample.g if isinstance(fit.sample.g, VaryingCoefficients) else None),
        "given knots": results.record.knots,
        "doubts": results.record.doubts,
        "fitted": results.fittedvalues,
        "kept rows": fit.kept,
        "precision": fit.sample.precision,
        "loss": _pack(fit.loss),
        "scale": fit.scale,
        "spread": _pack(fit.spread),
        "converged": results.converged,
        "params penalized": results.penalized.beta,
        "shrunk": estimate.shrunk,
        "alpha": estimate.alpha,
        "changes": [results.penalized.added, results.penalized.dropped, estimate.controls],
        "path": _pack(results.trace if results.was_penalized else None),
        "method": _pack(settings.method),
        "penalty": _pack(settings.penalty),
        "given alpha": settings.alpha,
        "criterion": settings.criterion,
        "standardize": settings.standardize,
        "start params": results.record.start_params,
        "cov type": results.kind.name,
        "dependence": _pack(results.kind.dependence),
        "time order": getattr(results.kind.dependence, "order", None),
        "untested": estimate.untested,
        "blind spots": [
            results.covariance.blind.directions,
            results.covariance.blind.to_parameters,
        ],
        "typical weight": results.typical_weight,
        "covariance": _pack(results.covariance),
        "warnings": [[type(finding).__name__, str(finding)] for finding in results.findings],
    }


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
        model = _build(document, g, jac, namespace or {}, trusted)
        for kept in document["restrictions"]:
            _check(np.ndim(kept) == 1 and len(kept) <= model.terms.size, "a restriction")
            model = model.restricted(kept)
        return ResultsWrapper(_attach(model, document["fit"], penalty))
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
    data, record = document["data"], document["model"]
    cls, options = _MODELS[record["kind"]], {"weights": data["weights"]}
    used = data["used"]
    _check(used.dtype == bool and used.ndim == 1, "the list of rows")
    if cls is not PenalizedSIVC:
        options |= _arguments(record, g, jac)
    if "formula" in data:
        columns = dict(data["table"])
        _check(all(column.shape == (used.sum(),) for column in columns.values()), "a column")
        table = pd.DataFrame(columns, pd.RangeIndex(used.sum()))
        names = {"pd": pd, "pandas": pd, **dict(data["constants"]), **namespace}
        if not trusted:
            refuse_costly(
                *_sides(data["formula"], record, options.get("g"), names), names | columns
            )
        if document["version"] == 1:
            # The mark is one of the formula's constants, so it is saved again with them.
            names[UNTYPED] = True
        options["drop_cols"] = data.get("drop_cols")
        options["namespace"] = names if trusted else Untrusted(names)
        if cls is PenalizedSIVC:
            options["index"] = record["index formula"]
        model = cls.from_formula(data["formula"], table, **options)
    else:
        y, X = pd.Series(data["y"], name=data["response"]), data["X"]
        exog = X if data["columns"] is None else pd.DataFrame(X, columns=data["columns"])
        parts = (
            [exog[record[part]] for part in ("index", "varying")]
            if cls is PenalizedSIVC
            else [exog]
        )
        model = cls(y, *parts, **options)
    if model.layout.names != (names := record.get("names") or record["index"]):
        raise ValueError(f"The rebuilt model has the parameters {model.layout.names}, not {names}.")
    # Version 1 has no name for the weights.
    model.dataset = replace(model.dataset, weights_name=data.get("weights name"))
    if len(index := data["index"]) == len(used):
        return model.relabelled(index, used, data["labelled"])
    _check(len(index) == used.sum(), "the index")
    model = model.relabelled(index[np.maximum(used.cumsum() - 1, 0)], used, data["labelled"])
    rows = model.dataset.rows
    saved = _SavedRows(**{field.name: getattr(rows, field.name) for field in fields(rows)})
    model.dataset = replace(model.dataset, rows=saved)
    return model


def _sides(
    formula: str, record: dict[str, Any], g: Any, names: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """Return the response, and each set of terms that `from_formula` will hand to patsy."""
    left, right = split_formula(formula)
    if record["kind"] == "single index":
        # An index that is a list holds only the names of columns.
        index = record["index formula"]
        return left, [right] if isinstance(index, list) else [right, prepare(index)]
    if (call := spelled(right, names)) and (g is None or g is call[0]):
        return left, [call[1]]
    if g is None and ((blocks := cut_blocks(right)[1]) or record["start"] is not None):
        return left, list(blocks.values())
    return left, [right]


def _arguments(record: dict[str, Any], g: Any, jac: Any) -> dict[str, Any]:
    if record["g"] is None and g is None:
        raise ValueError("This fit's mean function was your own. Pass it again: load(path, g=...).")
    start = record["start"]
    if start is not None and (record["named by start"] or record["g"] is not None):
        start = dict(zip(record["names"], start, strict=True))
    return {
        "g": g if record["g"] is None else BUILT_INS.get(record["g"]),
        "jac": jac,
        "start": start,
        "bounds": {name: limits for name, *limits in record["bounds"]},
        "penalized": record["penalized"],
        "focus": record["focus"],
    }


def _attach(model: Any, record: dict[str, Any], penalty: Penalty | None) -> Fitted:
    kind = CovarianceType(record["cov type"], _unpack(record["dependence"]))
    if (order := record.get("time order")) is not None:
        kind = replace(kind, dependence=replace(kind.dependence, order=order))  # type: ignore[type-var]
    method: Method = _unpack(record["method"])
    loss: Loss = _unpack(record["loss"])
    settings = Settings(
        method,
        penalty or _unpack(record["penalty"]),
        record["given alpha"],
        record["criterion"],
        record["standardize"],
    )
    sample = replace(model.problem(method)[0], precision=record["precision"])
    sample = replace(sample, g=_unpack(record["splines"]) or sample.g)
    beta, free, kept = record["params"], record["selected"], record["kept rows"]
    _check_sizes(record, sample)
    with np.errstate(all="ignore"):
        fitted, saved = sample.fitted(beta), record["fitted"]
        slack = 1e-9 * np.median(np.abs(sample.y))
        if not np.allclose(fitted, saved, rtol=1e-7, atol=slack, equal_nan=True):
            raise ValueError("g does not reproduce the saved fit. Pass the function that it used.")
        solution = Solution(
            sample.subset(kept).expand(loss, beta, free, False), record["converged"], 0
        )
    fit = Tuned(sample, kept, loss, free, solution, record["scale"], _unpack(record["spread"]))
    trace = record["path"] and partial(_unpack, record["path"])
    added, dropped, controls = map(tuple, record["changes"])
    penalized = partial(Penalized, record["params penalized"], added, dropped)
    estimate = Estimate(fit, record["shrunk"], record["alpha"], controls, trace, penalized)
    estimate = replace(estimate, untested=tuple(record.get("untested", ())))
    covariance = _unpack(record["covariance"])
    if "blind spots" in record:
        covariance = replace(covariance, blind=BlindSpots(*record["blind spots"]))
    results = model.results_class(
        model,
        Record(
            estimate,
            settings,
            kind,
            covariance,
            record["start params"],
            record["given knots"],
            tuple(record["doubts"]),
        ),
    )
    results.typical_weight = record.get("typical weight", 1.0)
    results.findings = [
        getattr(exceptions, name)(text)
        for name, text in record["warnings"]
        if name.endswith("Warning")
    ]
    return results


def _check_sizes(record: dict[str, Any], sample: Sample) -> None:
    """Refuse numbers whose products would be far larger than the data."""
    for name in ("fitted", "kept rows", "precision"):
        _check(np.shape(record[name]) == sample.y.shape, name)
    beta, free, covariance = record["params"], record["selected"], record["covariance"]
    _check(beta.ndim == free.ndim == 1 and np.ndim(record["scale"]) == 0, "the estimate")
    _check(len(np.unique(free)) == len(free) and record["kept rows"].dtype == bool, "selected")
    _check(len(covariance["unidentified"]) == len(beta), "the covariance")
    width = max(len(free), covariance["root"].shape[1])
    _check(len(beta) * width <= 2 * sample.X.size + MAX_COLUMNS**2, "the covariance")
    if isinstance(g := sample.g, VaryingCoefficients):
        _check(max(g.width, g.size) <= min(len(beta), MAX_COLUMNS), "the splines")
        _check(len(g.masses) == len(g.varying_columns), "the splines")
