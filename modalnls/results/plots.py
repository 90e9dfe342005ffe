"""Plots of a fit. They need matplotlib, which is an optional dependency."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from modalnls._typing import Floats
from modalnls.data.columns import as_numbers, holds_times
from modalnls.data.factors import WithLabels
from modalnls.estimators.base import TuningCurve
from modalnls.estimators.scale import OUTLIER_CUTOFF
from modalnls.exceptions import unknown
from modalnls.postfit.prediction import predict
from modalnls.postfit.refits import standardized_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from modalnls.results.fitted import Fitted

FIT, OUTLIER, QUIET = "#0072B2", "#D55E00", "0.45"
_CHOSEN: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
_MOST_LABELS = 10
_MOST_POINTS = 5000
# Positive values that span this ratio, and crowd at the low end, get a logarithmic axis.
_LOG_RANGE = 50


def subplots(
    rows: int, columns: int, size: tuple[float, float], **options: Any
) -> tuple["Figure", Any]:
    """Return a figure and its axes as a flat array."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from None
    figure, axes = pyplot.subplots(
        rows, columns, figsize=size, layout="constrained", squeeze=False, **options
    )
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes.ravel()


def plain(text: object) -> str:
    """Keep matplotlib from reading a name as mathematics, or a leading underscore as "hide me"."""
    return " " * str(text).startswith("_") + str(text).replace("$", r"\$")


def plot_path(results: "Fitted") -> "Figure":
    """Draw the coefficients and the criterion along the path."""
    if not results.was_penalized:
        raise ValueError("Nothing was penalized in this fit, so it has no path.")
    alphas, params, criterion, _ = results.trace
    figure, (top, bottom) = subplots(2, 1, (7.5, 5.5), sharex=True, height_ratios=[3, 1.2])
    penalized = np.flatnonzero(results.model.terms.owner >= 0)
    # In the user's units one large coefficient would flatten the rest.
    fit, standardized = results.record.fit, results.record.options.standardize
    effects = (standardized_path(results.record, params) if standardized else params)[:, penalized]
    kept = [k for k in np.argsort(-np.abs(effects[0])) if penalized[k] in fit.free][:_MOST_LABELS]
    others = np.delete(effects, kept, axis=1)
    if others.size:
        top.plot(alphas, others, color="0.75", linewidth=0.8)
    lines = [top.plot(alphas, effects[:, k])[0] for k in kept]
    labels = [plain(results.names[penalized[k]]) for k in kept]
    bottom.plot(alphas, criterion, color=QUIET, marker=".")
    for panel in (top, bottom):
        chosen = panel.axvline(results.alpha or alphas[0], **_CHOSEN)
    labels.append(f"alpha = {results.alpha:.3g}")
    figure.legend([*lines, chosen], labels, loc="outside right upper", frameon=False)
    label = "effect on the fit, in the response's units" if standardized else "coefficient"
    top.set(ylabel=label, title="Penalized coefficients", xscale="log")
    bottom.set(xlabel="alpha", ylabel=results.record.options.criterion.upper())
    return figure


def plot_fit(results: "Fitted", x: str | None, alpha: float) -> "Figure":
    """Draw the data with the fit, its band and its outliers."""
    data = results.model.dataset
    dates = [name for name, column in data.variables.items() if holds_times(column)]
    factors = {*data.encoder.factors(data.variables), *dates}
    varying = [name for name in data.variables if data.variables[name].nunique() > 1]
    numeric = [name for name in varying if name not in factors]
    if x is None and len(varying) == len(numeric) == 1:
        x = numeric[0]
    if x is not None and x not in numeric:
        raise ValueError(unknown("numeric variable", x, numeric))
    figure, (panel,) = subplots(1, 1, (7, 4.5))
    if x is None:
        across, up, label = results.fittedvalues, data.y, data.response
        order = np.argsort(across)[:: len(across) // _MOST_POINTS + 1]
        order = order[~results.outliers[order]] if not results.outliers.all() else order
        grid = across[order]
        bands = predict(results.record, None, None).summary_frame(alpha).iloc[order]
        # Rows with one fitted value differ in their intervals, so the band shows the typical row's.
        widths = bands.filter(like="_ci_").sub(bands["mean"], axis=0)
        typical = widths.rolling(len(grid) // 20 + 1, 1, center=True).median()
        bands = bands.assign(**typical.add(bands["mean"], axis=0))
    else:
        across, up, grid, bands = _along(results, x, factors, alpha)
        label = data.response + (", other variables held fixed" if len(varying) > 1 else "")
    level = f"{100 * (1 - alpha):g}%"
    for kind, shade, name in (("obs", 0.1, "of new rows"), ("mean", 0.3, "confidence band")):
        # numpy 1.24.0 cannot mask a Series, as matplotlib asks it to.
        limits = bands[[f"{kind}_ci_lower", f"{kind}_ci_upper"]].to_numpy().T
        panel.fill_between(
            grid, *limits, color=FIT, alpha=shade, linewidth=0, label=f"{level} {name}"
        )
    panel.plot(grid, bands["mean"], color=FIT, label="fit")
    _scatter(panel, results, across, up)
    wide = 0 < _LOG_RANGE * grid.min() < grid.max()
    if wide and across.min() > 0 and np.median(across) < 0.2 * grid.max():
        panel.set_xscale("log")
        if x is None:
            panel.set_yscale("symlog", linthresh=grid.min())
            panel.set_ylim(bottom=min(up.min(), 0) - grid.min() / 2)
    panel.set(xlabel=plain(x or "fitted value"), ylabel=plain(label))
    panel.legend(frameon=False)
    return figure


def _along(
    results: "Fitted", x: str, factors: Any, alpha: float
) -> tuple[Floats, Floats, Floats, pd.DataFrame]:
    """Return the rows and the curve in x, with the others at their medians or commonest levels."""
    data = results.model.dataset
    table = data.variables
    typical = {
        name: table[name].mode().iloc[0] if name in factors else np.median(as_numbers(table[name]))
        for name in table
    }
    values = as_numbers(table[x])
    even = np.linspace(values.min(), values.max(), 200)
    grid = np.union1d(even, np.quantile(values, np.linspace(0, 1, 50)))
    new = pd.DataFrame({**typical, x: grid})
    bands = predict(results.record, WithLabels(new, None), results.typical_weight).summary_frame(
        alpha
    )
    held = predict(
        results.record,
        WithLabels(pd.DataFrame({**typical, x: values}), None),
        None if results.record.options.sampling else data.weights,
    )
    stretch = np.sqrt(held.var_resid / predict(results.record, None, None).var_resid)
    return values, held.predicted + results.resid * stretch, grid, bands


def _scatter(panel: Any, results: "Fitted", across: Floats, up: Floats) -> None:
    outliers, crowded = results.outliers, results.nobs > _MOST_POINTS
    style: dict[str, Any] = {"s": 3 if crowded else 14, "rasterized": crowded}
    panel.scatter(across[~outliers], up[~outliers], color=QUIET, alpha=0.6, linewidths=0, **style)
    if outliers.any():
        style.update(s=2 * style["s"], color=OUTLIER, marker="x", linewidths=1)
        panel.scatter(across[outliers], up[outliers], label="outlier", **style)


def plot_curves(names: list[str], grid: Floats, curves: list[Floats], rug: Floats) -> "Figure":
    """Draw a panel for each function; `curves` holds the estimates, and the bands' two limits."""
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure, panels = subplots(rows, columns, (1 + 3.3 * columns, 3.1 * rows), sharex=True)
    rug = rug[(grid[0] <= rug) & (rug <= grid[-1])][:: len(rug) // 1000 + 1]
    by_function = np.transpose(curves, (2, 0, 1))
    for panel, name, (estimate, lower, upper) in zip(panels, names, by_function, strict=False):
        panel.fill_between(grid, lower, upper, color=FIT, alpha=0.25, linewidth=0)
        panel.plot(grid, estimate, color=FIT)
        if np.nanmin(np.r_[lower, estimate]) < 0 < np.nanmax(np.r_[upper, estimate]):
            panel.axhline(0, color=QUIET, linewidth=0.6)
        along_axis = panel.get_xaxis_transform()
        panel.plot(rug, np.full(len(rug), 0.02), "|", color=QUIET, alpha=0.4, transform=along_axis)
        panel.set(title=plain(name), xlabel="index")
        panel.tick_params(labelbottom=True)
    panels[0].set_ylabel("coefficient")
    for panel in panels[len(names) :]:
        panel.remove()
    return figure


def plot_diagnostics(results: "Fitted") -> "Figure":
    """Draw the residuals, their distribution, weights against leverage, and the bandwidth curve."""
    fit, estimator = results.record.fit, results.record.estimator
    curve, weighted = estimator.tuning_curve(fit), estimator.rejects
    figure, panels = subplots(2, 2, (9, 6.5)) if curve else subplots(1, 3, (12, 3.6))
    scaled = fit.residuals / max(results.scale, fit.problem.rows.resolution)
    unit = "residual, in scales"
    _scatter(panels[0], results, results.fittedvalues, scaled)
    for cutoff in (-OUTLIER_CUTOFF, OUTLIER_CUTOFF):
        panels[0].axhline(cutoff, color=QUIET, linestyle=":", linewidth=1)
    if np.abs(scaled).max() > 15:
        panels[0].set_yscale("symlog", linthresh=5, linscale=2)
        panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].set(title="Residuals", xlabel="fitted value", ylabel=unit)
    grid = np.linspace(-6, 6, 200)
    bins = int(np.clip(2 * np.sqrt(len(scaled)), 12, 60))
    share = np.full(len(scaled), bins / 12 / len(scaled))
    panels[1].hist(scaled, bins, range=(-6, 6), weights=share, color="0.75")
    panels[1].plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), color=FIT)
    panels[1].set(title="Distribution, beside the normal", xlabel=unit, ylabel="density")
    # The hat value itself would hide a bad leverage point, whose weight is zero.
    variance = fit.prediction_variance()
    leverage = variance / (1 + (1 - results.weights) * variance)
    _scatter(panels[2], results, leverage, results.weights if weighted else scaled)
    title = "Weights against leverage" if weighted else "Residuals against leverage"
    panels[2].set(title=title, xlabel="leverage at full weight")
    panels[2].set_ylabel("weight" if weighted else unit)
    panels[2].locator_params(axis="x", nbins=5)
    if results.outliers.any():
        panels[2].legend(frameon=False)
    if curve:
        _bandwidth_curve(panels[3], curve, results.bandwidth, results.scale)
    return figure


def _bandwidth_curve(panel: Any, curve: TuningCurve, bandwidth: float, scale: float) -> None:
    panel.axvspan(*curve.searched, color="0.92", label='range of "auto"')
    panel.plot(curve.multiples, curve.variances, color=FIT)
    panel.axvline(bandwidth / scale, label=f"h = {bandwidth:.3g}", **_CHOSEN)
    panel.set(title="Bandwidth", xlabel="bandwidth, in scales", ylabel="relative variance")
    panel.legend(frameon=False)
