"""Checks on the arguments of `fit` and of the results' methods."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from modalnls._typing import Indices
from modalnls.data.columns import as_labels, is_missing
from modalnls.data.dataset import UserRows
from modalnls.data.tables import as_table
from modalnls.exceptions import unknown
from modalnls.inference import covariances
from modalnls.inference.clusters import Clusters
from modalnls.inference.covariances import CovarianceType

COV_TYPES = ("HC0", "HC1", "HC2", "HC3", "nonrobust", "cluster", "CR1", "CR2", "CR3", "HAC")
CRITERIA = ("ebic", "bic", "aic", "cv")
_TIMES = ("datetime64", "datetime", "date", "period", "timedelta64")
_COV_KEYWORDS = {
    "cluster": ("groups", "use_correction"),
    "HAC": ("maxlags", "use_correction"),
    **dict.fromkeys(["CR1", "CR2", "CR3"], ("groups",)),
}


def choice(value: Any, name: str, known: Sequence[str]) -> str:
    """Return the entry of `known` that `value` spells, in any case."""
    for option in known:
        if isinstance(value, str) and value.lower() == option.lower():
            return option
    raise ValueError(unknown(name, value, known))


def flag(value: Any, name: str) -> bool:
    """Refuse anything but True and False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def number_or(value: Any, name: str, words: Sequence[str], zero: bool = False) -> str | float:
    """Return one of `words`, or a finite number above 0 (or equal to it, if `zero`)."""
    if isinstance(value, str):
        return choice(value, name, words)
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not (real and (1e-100 < value < 1e100 or (zero and 0 <= value < 1e100))):
        kinds = " or ".join([*map(repr, words), "a number >= 0" if zero else "a positive number"])
        raise ValueError(f"{name} must be {kinds}, not {value!r}.")
    return float(value)


def count(value: Any, name: str, least: int) -> int:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def covariance_type(cov_type: Any, cov_kwds: Any, rows: UserRows) -> CovarianceType:
    """Read `cov_type` and `cov_kwds`."""
    if isinstance(cov_type, CovarianceType) and not cov_kwds:
        return cov_type
    name, keywords = choice(cov_type, "cov_type", COV_TYPES), {} if cov_kwds is None else cov_kwds
    if not isinstance(keywords, Mapping):
        raise TypeError(f"cov_kwds must be a dict, not {type(keywords).__name__}.")
    for key in keywords:
        if name not in _COV_KEYWORDS:
            raise ValueError(f"cov_type={name!r} takes no cov_kwds, but got {key!r}.")
        if key not in _COV_KEYWORDS[name]:
            raise ValueError(unknown(f"keyword for cov_type={name!r}:", key, _COV_KEYWORDS[name]))
    corrected = keywords.get("use_correction")
    corrected = None if corrected is None else flag(corrected, "use_correction")
    if "groups" in _COV_KEYWORDS.get(name, ()):
        if keywords.get("groups") is None:
            raise ValueError(f'cov_type="{name}" needs cov_kwds={{"groups": ...}}.')
        order = int(name[-1]) if name != "cluster" else 2 if corrected is None else 1
        clusters = read_clusters(keywords["groups"], rows)
        return replace(clusters, use_correction=corrected is not False, order=order, called=name)
    if name == "HAC":
        n, lags = len(rows.labels), keywords.get("maxlags")
        lags = int(4 * (n / 100) ** (2 / 9)) if lags is None else count(lags, "maxlags", 0)
        if lags >= n:
            raise ValueError(f"maxlags is {lags}, but there are only {n} rows.")
        return covariances.Autocorrelated(lags, n, corrected, _time_order(rows))
    if name == "nonrobust":
        return covariances.Classical()
    return covariances.Heteroskedastic(int(name[-1]))


def _time_order(rows: UserRows) -> Indices | None:
    """Sort by the index's dates, within its other levels; None if there is nothing to sort."""
    levels = [rows.labels.get_level_values(j) for j in range(rows.labels.nlevels)]
    dated = [level.inferred_type in _TIMES for level in levels]
    if sum(dated) != 1:
        return None
    times = levels.pop(dated.index(True))
    if times.hasnans:
        raise ValueError(f"HAC needs a date for {rows.describe(int(times.isna().argmax()))}.")
    keys = [pd.factorize(times, sort=True)[0], *(pd.factorize(level)[0] for level in levels)]
    if (np.diff(keys[0]) >= 0).all():
        return None
    if not rows.labels.is_unique:
        raise ValueError(
            f"HAC needs the rows in the order of time, but the index is not sorted and repeats "
            f"{times[rows.labels.duplicated()][0]}. Sort the rows, or for a panel add the unit to "
            'the index or use cov_type="cluster".'
        )
    return np.lexsort(keys)


def read_clusters(groups: Any, rows: UserRows) -> Clusters:
    """Number the clusters of one or two groupings, for the rows in use."""
    if isinstance(groups, list | tuple) and len(groups) <= 2 < len(rows.labels):
        parts = list(groups)
    elif isinstance(groups, str | pd.Series):
        parts = [groups]
    else:
        table = as_table(groups, "groups")
        parts = [table.iloc[:, j] for j in range(table.shape[1])]
        if not isinstance(groups, pd.DataFrame):
            parts = [part.to_numpy() for part in parts]
    if len(parts) not in (1, 2):
        raise ValueError(f"groups must hold one or two groupings, not {len(parts)}.")
    codes, names = zip(*(_codes(rows.align(part, "groups"), rows) for part in parts), strict=True)
    return Clusters(codes, labels=names)


def _codes(labels: pd.Series, rows: UserRows) -> tuple[Indices, pd.Index]:
    if (gaps := is_missing(labels)).any():
        where = rows.describe(int(gaps.argmax()))
        raise ValueError(f"The cluster label in {labels.name!r} is missing in {where}.")
    codes, distinct = pd.factorize(labels)
    # As for a factor, labels that differ only in spaces are refused.
    as_labels(pd.Series(distinct, name=labels.name))
    if not codes.any():
        raise ValueError(f"{labels.name!r} has one cluster; at least two are needed.")
    return np.asarray(codes), distinct.rename(labels.name)
