"""Which of a table's labels are its units, and which its times.

Twelve firms in each year look just like twelve months, so only a type or a name can tell. Where
neither does, the user is asked.
"""

import re
from typing import Any

import numpy as np
import pandas as pd

from modalnls.data.columns import holds_times
from modalnls.data.dataset import Dataset

PANEL = 'cov_type="hac-panel" with cov_kwds={"groups": ..., "time": ...}'
# The words for times, from the longest span to the shortest, and those for units.
_SPANS = "year yr fy fyear wave season quarter qtr month mon week"
_TIMES = [*_SPANS.split(), "date", "day", "dow", "weekday", "period", "time", "t", "hour"]
_UNITS = "id i u unit entity group panel firm company state country county region person household"
# No more levels than a year has weeks could be a part of the calendar.
_MOST_SEASONS = 53


def _words(column: pd.Series) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(column.name))}


def _span(column: pd.Series) -> int:
    """Rank a column of times among the others, from 0 for years; -1 if it holds no times."""
    words = {"date"} if holds_times(column) else _words(column)
    ranks = (rank for rank, word in enumerate(_TIMES) if word in words)
    return max(ranks, default=-1)


def _split(columns: list[pd.Series]) -> tuple[list[pd.Series], list[pd.Series]]:
    """Return the columns that hold no times, and the others with the longest span first."""
    times = [column for column in columns if _span(column) >= 0]
    return [column for column in columns if _span(column) < 0], sorted(times, key=_span)


def _identify(columns: list[Any]) -> bool:
    return bool(columns) and pd.MultiIndex.from_arrays(columns).is_unique


def panel_keys(name: str, given: dict[str, Any], data: Dataset) -> tuple[list[Any], list[Any]]:
    """Find the units and the times: as given, in the index, or among the absorbed factors."""
    rows = data.rows
    levels = [pd.Series(rows.labels.get_level_values(j)) for j in range(rows.labels.nlevels)]
    units, times = _split(levels)
    # A lone level that has no name, or no repeats, only labels the rows.
    units *= len(levels) > 1 or not (rows.labels.name is None or rows.labels.is_unique)
    absorbed = _split(list(data.absorbed.labels.columns.values()) if data.absorbed else [])
    if "time" in given:
        times = [rows.align(given["time"], "time")]
        units = [unit for unit in units if not np.array_equal(unit, times[0])]
    if name == "hac-groupsum":
        return [], times
    if "groups" in given:
        units = [rows.align(given["groups"], "groups")]
        return units, times or absorbed[1] * _identify(units + absorbed[1])
    if not units and _identify(times):
        return [], times
    if not units and "time" in given:
        # As in statsmodels, a unit begins where time goes back, unless that makes too many.
        codes = pd.factorize(in_order(times[0]), sort=True)[0]
        runs = np.cumsum(np.diff(codes, prepend=0) < 0)
        return [pd.Series(runs * (runs[-1] < np.bincount(codes).max()))], times
    if len(levels) > 1 and not times:
        raise ValueError(
            f"HAC cannot tell which level of the index ({', '.join(map(str, rows.labels.names))}) "
            f"is the time. For a panel use {PANEL}, and for one series call reset_index()."
        )
    units = units or sorted(absorbed[0], key=pd.Series.nunique)[-1:]
    times = times or absorbed[1] * bool(units)
    # A date or a period is not divided any further.
    if "time" not in given and max(map(_span, times), default=0) < _TIMES.index("date"):
        for unit in units:
            _refuse_if_season(unit)
    return units, times


def _refuse_if_season(column: pd.Series) -> None:
    few = pd.api.types.is_numeric_dtype(column) and column.nunique() <= _MOST_SEASONS
    if few and _words(column).isdisjoint(_UNITS.split()):
        raise ValueError(
            f"HAC cannot tell whether {column.name!r} numbers a panel's units or the seasons of "
            f"one series. For a panel use {PANEL}. For one series, rename it 'season'."
        )


def in_order(times: pd.Series) -> pd.Series:
    """Return times that sort as they should. Text does so only as dates, written year first."""
    if isinstance(times.dtype, pd.CategoricalDtype) and not times.cat.ordered:
        times = times.astype(times.cat.categories.dtype)
    if pd.api.types.infer_dtype(times) != "string":
        return times
    if (dates := pd.to_datetime(times, errors="coerce", format="ISO8601", utc=True)).hasnans:
        raise ValueError(
            f"{times.name!r} is text, such as {times[dates.isna()].iloc[0]!r}, which has no order "
            "in time. Convert it to dates or numbers."
        )
    return dates
