"""Plots of the path, the coefficient functions, the profiles and the residuals."""

from typing import TYPE_CHECKING, Any

import numpy as np

from modalnls._typing import Floats
from modalnls.estimators.base import TuningCurve
from modalnls.estimators.scale import OUTLIER_CUTOFF
from modalnls.postfit.profiles.intervals import Profile
from modalnls.postfit.refits import standardized_path
from modalnls.postfit.reported import Reported
from modalnls.results.plots.drawing import FIT, QUIET, legend, panel_grid, plain, scatter, subplots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from modalnls.results.fitted import Fitted

_CHOSEN: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
_MOST_LABELS = 10
# A profile is drawn up to this multiple of its interval's level.
_PROFILE_REACH = 1.4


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


def plot_curves(names: list[str], grid: Floats, curves: list[Floats], rug: Floats) -> "Figure":
    """Draw a panel for each function; `curves` holds the estimates, and the bands' two limits."""
    figure, panels = panel_grid(len(names), sharex=True)
    rug = rug[(grid[0] <= rug) & (rug <= grid[-1])][:: len(rug) // 1000 + 1]
    by_function = np.transpose(curves, (2, 0, 1))
    for panel, name, (estimate, lower, upper) in zip(panels, names, by_function, strict=True):
        panel.fill_between(grid, lower, upper, color=FIT, alpha=0.25, linewidth=0)
        panel.plot(grid, estimate, color=FIT)
        if np.nanmin(np.r_[lower, estimate]) < 0 < np.nanmax(np.r_[upper, estimate]):
            panel.axhline(0, color=QUIET, linewidth=0.6)
        along_axis = panel.get_xaxis_transform()
        panel.plot(rug, np.full(len(rug), 0.02), "|", color=QUIET, alpha=0.4, transform=along_axis)
        panel.set(title=plain(name), xlabel="index")
        panel.tick_params(labelbottom=True)
    panels[0].set_ylabel("coefficient")
    return figure


def plot_profiles(profiles: dict[int, Profile], reported: Reported, alpha: float) -> "Figure":
    """Draw each parameter's signed root tau, with Wald's line and the interval's level."""
    figure, panels = panel_grid(len(profiles), sharey=True)
    for panel, (j, profile) in zip(panels, profiles.items(), strict=True):
        level = profile.critical(alpha)
        limits, reach = profile.limits(alpha), _PROFILE_REACH * level
        low, high = profile.span(alpha, _PROFILE_REACH)
        values = np.linspace(low, high, 201)
        panel.plot(values, list(map(profile.tau, values)), color=FIT, label="profile")
        wald = (values - reported.params[j]) / reported.errors[j]
        panel.plot(values, wald, color=QUIET, linestyle="--", linewidth=1, label="Wald")
        label = f"{100 * (1 - alpha):g}% limits"
        ends = [(t, profile.tau(t)) for t in limits[np.isfinite(limits)]]
        panel.plot(*np.reshape(ends, (-1, 2)).T, "o", color=FIT, label=label)
        for height in (-level, level):
            panel.axhline(height, color=QUIET, linestyle=":", linewidth=1)
        panel.set(xlabel=plain(reported.names[j]), ylim=(-reach, reach))
        panel.locator_params(axis="x", nbins=5)
    panels[0].set_ylabel("tau")
    legend(figure, panels[0])
    return figure


def plot_diagnostics(results: "Fitted") -> "Figure":
    """Draw the residuals, their distribution, weights against leverage, and the bandwidth curve."""
    fit, estimator = results.record.fit, results.record.estimator
    curve, weighted = estimator.tuning_curve(fit), estimator.rejects
    figure, panels = subplots(2, 2, (9, 6.5)) if curve else subplots(1, 3, (12, 3.6))
    scaled = fit.residuals / max(results.scale, fit.problem.rows.resolution)
    unit = "residual, in scales"
    scatter(panels[0], results.fittedvalues, scaled, results.outliers)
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
    scatter(panels[2], leverage, results.weights if weighted else scaled, results.outliers)
    title = "Weights against leverage" if weighted else "Residuals against leverage"
    panels[2].set(title=title, xlabel="leverage at full weight")
    panels[2].set_ylabel("weight" if weighted else unit)
    panels[2].locator_params(axis="x", nbins=5)
    if curve:
        _bandwidth_curve(panels[3], curve, results.bandwidth, results.scale)
    legend(figure, *panels[2:])
    return figure


def _bandwidth_curve(panel: Any, curve: TuningCurve, bandwidth: float, scale: float) -> None:
    panel.axvspan(*curve.searched, color="0.92", label='range of "auto"')
    panel.plot(curve.multiples, curve.variances, color=FIT)
    panel.axvline(bandwidth / scale, label=f"h = {bandwidth:.3g}", **_CHOSEN)
    panel.set(title="Bandwidth", xlabel="bandwidth, in scales", ylabel="relative variance")
