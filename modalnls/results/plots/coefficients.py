"""Estimates with their intervals: a row for each, or along a factor's levels."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from modalnls._typing import Floats, Indices
from modalnls.data.dataset import Term
from modalnls.results.plots.drawing import FIT, QUIET, legend, plain, subplots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from modalnls.results.fitted import Fitted

# Beyond this many rows the default leaves out dropped terms, and then the widest ones.
_MOST_ROWS = 40
_MOST_TICKS = 25


def plot_coefficients(results: "Fitted", names: Any, alpha: float) -> "Figure":
    """Draw the parameters that `names` cover, in that order."""
    layout = results.layout
    if names is None:
        if not len(shown := _default(results)):
            raise ValueError("The model has no coefficients to plot. See fixef().")
    else:
        if not layout.mask(names, "names").any():
            raise ValueError("names is empty, so there is nothing to plot.")
        listed = [names] if isinstance(names, str) else names
        shown = pd.unique(np.concatenate([layout.positions(name, "names") for name in listed]))
    table = results.summary_frame(alpha).iloc[shown].assign(reference=False)
    term = next((t for t in layout.terms if np.isin(shown, t.positions).all()), None)
    by_level = term and len(shown) > 1 and _by_level(results, term, table)
    if by_level:
        table, label = by_level
        figure, (panel,) = subplots(1, 1, (7, 4.2))
        places = _level_axis(panel, table.index)
        panel.axhline(0, color=QUIET, linewidth=0.8)
        panel.set(xlabel=plain(label), ylabel="coefficient")
    else:
        figure, (panel,) = subplots(1, 1, (7, min(1.3 + 0.28 * len(table), 40)))
        places = np.arange(len(table), dtype=float)
        panel.set_yticks(places, [plain(name) for name in table.index])
        panel.axvline(0, color=QUIET, linewidth=0.8)
        panel.set(xlabel="coefficient", ylim=(len(table) - 0.5, -0.5))
    _draw(panel, places, table, bool(by_level), alpha)
    legend(figure, panel)
    return figure


def _default(results: "Fitted") -> Indices:
    intercepts = results.layout.intercepts
    shown = (~intercepts | intercepts.all()) & ~results.infinite
    if shown.sum() > _MOST_ROWS and (shown & results.selected).any():
        shown &= results.selected
    for term in sorted(results.layout.terms, key=lambda term: -len(term.positions)):
        if shown.sum() > max(_MOST_ROWS, shown[term.positions].sum()) and len(term.positions) > 1:
            shown[term.positions] = False
    return np.flatnonzero(shown)


def _by_level(
    results: "Fitted", term: Term, table: pd.DataFrame
) -> tuple[pd.DataFrame, str] | None:
    """Index the table by the levels of the factor that tells its rows apart, if one does."""
    every = [results.names[j] for j in term.positions]
    lone = {t.name: t for t in results.record.data.terms if t.coding}
    for factor in sorted(term.factors):
        pattern = re.compile(rf"{re.escape(factor)}\[(?:T\.)?(.*?)\](?::|$)")
        labels = {name: match[1] for name in every if (match := pattern.search(name))}
        if len(set(labels.values())) < len(every):
            continue
        table, coding = table.rename(labels), lone[factor].coding if factor in lone else None
        levels = list(map(str, coding[0])) if coding else []
        if not set(labels.values()) <= set(levels):
            levels = list(labels.values())
        levels = [level for level in levels if level in table.index or level not in labels.values()]
        table = table.reindex(levels).assign(
            reference=[level not in table.index for level in levels]
        )
        return table, lone[factor].aliases[-1] if factor in lone else factor
    return None


def _level_axis(panel: Any, levels: pd.Index) -> Floats:
    """Place numbers at their values, and other labels evenly."""
    numbers = pd.to_numeric(pd.Series(levels, dtype=object), errors="coerce").to_numpy(dtype=float)
    numeric = bool(np.isfinite(numbers).all())
    places = numbers if numeric else np.arange(len(levels), dtype=float)
    if numeric and len(levels) > _MOST_TICKS:
        return places
    labels = [f"{number:g}" for number in numbers] if numeric else list(map(plain, levels))
    panel.set_xticks(places, labels)
    if sum(map(len, labels)) > 60:
        panel.tick_params(axis="x", labelrotation=90)
    return places


def _draw(panel: Any, places: Floats, table: pd.DataFrame, upright: bool, alpha: float) -> None:
    reference, kept = table["reference"].to_numpy(), table["selected"].eq(True).to_numpy()
    values, low, high = table[["coef", "ci_lower", "ci_upper"]].to_numpy(dtype=float).T
    lines = panel.vlines if upright else panel.hlines
    label = f"{100 * (1 - alpha):g}% interval"
    # An open end runs past every finite one.
    ends = np.concatenate([values, low, high, [0.0]])
    least, most = np.percentile(ends[np.isfinite(ends)], [0, 100])
    low, high = np.clip([low, high], 1.2 * least - 0.2 * most, 1.2 * most - 0.2 * least)
    lines(places[kept], low[kept], high[kept], color=FIT, label=label)
    for rows, label, style in (
        (kept, "estimate", {"marker": "o", "color": FIT}),
        (reference, "reference", {"marker": "o", "color": FIT, "markerfacecolor": "white"}),
        (~kept & ~reference, "dropped", {"marker": "x", "color": QUIET}),
    ):
        if rows.any():
            points = places[rows], np.where(kept, values, 0.0)[rows]
            panel.plot(*points[:: 1 if upright else -1], linestyle="", label=label, **style)
