"""The data with the fit and its bands, on axes that the outliers cannot stretch."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from modalnls._typing import Floats, Mask
from modalnls.data.columns import as_numbers, holds_times
from modalnls.data.dataset import NewRows
from modalnls.exceptions import unknown
from modalnls.postfit.prediction import predict
from modalnls.results.plots.drawing import (
    FIT,
    MOST_POINTS,
    OUTLIER,
    QUIET,
    legend,
    plain,
    scatter,
    subplots,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from modalnls.results.fitted import Fitted

# Positive values that span this ratio, and crowd at the low end, get a logarithmic axis.
_LOG_RANGE = 50
# The bulk leaves out the outliers, and among many rows this share at each end.
_TAIL = 0.005
# An axis still takes in the rows that lie within this share of the bulk's range from it.
_REACH = 0.15
# A variable with this many rows for each of its values is jittered.
_ROWS_PER_VALUE = 40


def plot_fit(results: "Fitted", x: str | None, alpha: float) -> "Figure":
    """Draw the data with the fit, its bands and its outliers."""
    data, outliers = results.model.dataset, results.outliers
    dates = [name for name, column in data.variables.items() if holds_times(column)]
    factors = {*data.encoder.factors(data.variables), *dates}
    varying = [name for name in data.variables if data.variables[name].nunique() > 1]
    numeric = [name for name in varying if name not in factors]
    if x is None and len(varying) == len(numeric) == 1:
        # A series that goes back and forth in its variable is no curve along it.
        ordered = data.variables[numeric[0]].is_monotonic_increasing
        x = numeric[0] if ordered or not data.series else None
    if x is not None and x not in numeric:
        raise ValueError(unknown("numeric variable", x, numeric))
    across = results.fittedvalues if x is None else as_numbers(data.variables[x])
    usual = ~outliers | outliers.all()
    span = _limits(across, across[usual])
    if x is None:
        up, (grid, bands) = data.y, _against_the_fit(results, usual, alpha)
    elif data.series:
        order = np.argsort(across, kind="stable")
        up, grid = data.y, across[order]
        bands = predict(results.record, None, None).summary_frame(alpha).iloc[order]
    else:
        up, grid, bands = _along(results, x, span, factors, alpha)
        across = _jittered(across)
    figure, (panel,) = subplots(1, 1, (7, 4.8))
    for kind, shade, name in (("obs", 0.12, "of new rows"), ("mean", 0.35, "confidence band")):
        # numpy 1.24.0 cannot mask a Series, as matplotlib asks it to.
        limits = bands[[f"{kind}_ci_lower", f"{kind}_ci_upper"]].to_numpy().T
        label = f"{100 * (1 - alpha):g}% {name}"
        panel.fill_between(grid, *limits, color=FIT, alpha=shade, linewidth=0, label=label)
    panel.plot(grid, bands["mean"], color=FIT, label="fit", zorder=3)
    cut = int(_TAIL * usual.sum())
    bulk = np.sort(up[usual])[[cut, -1 - cut]]
    low, high = _limits(up, np.r_[bulk, bands["mean"]])
    if 0 < _LOG_RANGE * span[0] < span[1] and np.median(across) < 0.2 * span[1]:
        panel.set_xscale("log")
        if x is None:
            panel.set_yscale(
                "log" if low > 0 else "symlog", **{} if low > 0 else {"linthresh": span[0]}
            )
    _draw_rows(panel, across, up, outliers, _limits(across, across[usual]), (low, high))
    others = len(varying) > 1 or data.offset
    held = ", other variables held fixed" if x is not None and others and not data.series else ""
    panel.set(xlabel=plain(x or "fitted value"), ylabel=plain(data.response + held))
    legend(figure, panel)
    return figure


def _limits(values: Floats, bulk: Floats) -> tuple[float, float]:
    """Return the range of the bulk, and of the values that lie near it."""
    low, high = np.nanmin(bulk), np.nanmax(bulk)
    reach = _REACH * (high - low) or np.inf
    near = values[(low - reach < values) & (values < high + reach)]
    return float(near.min(initial=low)), float(near.max(initial=high))


def _draw_rows(
    panel: Any,
    across: Floats,
    up: Floats,
    outliers: Mask,
    span: tuple[float, float],
    height: tuple[float, float],
) -> None:
    """Scatter the rows within these limits, and point at the others from the edge."""
    x, y = np.clip(across, *span), np.clip(up, *height)
    sides = {"^": up > y, "v": up < y, ">": (across > x) & (up == y), "<": (across < x) & (up == y)}
    inside = (across == x) & (up == y)
    label = f"{np.any(list(sides.values()), axis=0).sum()} beyond the axes"
    for marker, rows in sides.items():
        if rows.any():
            colours = np.where(outliers[rows], OUTLIER, QUIET)
            panel.scatter(
                x[rows], y[rows], 22, colours, marker=marker, linewidths=0, label=label, zorder=2
            )
            label = "_"
    scatter(panel, across[inside], up[inside], outliers[inside])
    # The bands may run far beyond the rows.
    panel.dataLim.set_points(np.column_stack([span, height]))
    panel.margins(0.025)
    panel.autoscale_view()


def _jittered(values: Floats) -> Floats:
    distinct = np.unique(values)
    if len(values) < max(_ROWS_PER_VALUE * len(distinct), 500):
        return values
    width = 0.35 * np.diff(distinct).min()
    return values + np.random.default_rng(0).uniform(-width, width, len(values))


def _against_the_fit(results: "Fitted", usual: Mask, alpha: float) -> tuple[Floats, pd.DataFrame]:
    order = np.flatnonzero(usual)[np.argsort(results.fittedvalues[usual])]
    order = order[np.linspace(0, len(order) - 1, min(len(order), MOST_POINTS)).astype(int)]
    bands = predict(results.record, None, None).summary_frame(alpha).iloc[order]
    # Rows with one fitted value differ in their intervals, so the band shows the typical row's.
    widths = bands.filter(like="_ci_").sub(bands["mean"], axis=0)
    typical = widths.rolling(len(order) // 20 + 1, 1, center=True).median()
    return results.fittedvalues[order], bands.assign(**typical.add(bands["mean"], axis=0))


def _along(
    results: "Fitted", x: str, span: tuple[float, float], factors: Any, alpha: float
) -> tuple[Floats, Floats, pd.DataFrame]:
    """Return the rows and the curve in x, with the others at their medians or commonest levels."""
    data = results.model.dataset
    table = data.variables
    typical = {
        name: table[name].mode().iloc[0] if name in factors else np.median(as_numbers(table[name]))
        for name in table
    }
    values = as_numbers(table[x])
    grid = np.union1d(
        np.linspace(*span, 200), np.quantile(values, np.linspace(0, 1, 50)).clip(*span)
    )
    new = pd.DataFrame({**typical, x: grid})
    bands = predict(results.record, NewRows(new, None), results.typical_weight).summary_frame(alpha)
    held = predict(
        results.record,
        NewRows(pd.DataFrame({**typical, x: values}), None),
        None if results.record.options.sampling else data.weights,
    )
    stretch = np.sqrt(held.var_resid / predict(results.record, None, None).var_resid)
    return held.predicted + results.resid * stretch, grid, bands
