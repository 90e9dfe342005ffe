"""The colours, figures and marks that the plots share."""

from typing import TYPE_CHECKING, Any

from modalnls._typing import Floats, Mask

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIT, OUTLIER, QUIET = "#0072B2", "#D55E00", "0.45"
_SOLID_POINTS, MOST_POINTS = 600, 5000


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


def panel_grid(count: int, **options: Any) -> tuple["Figure", Any]:
    """Return a figure with so many panels, in rows of three."""
    columns = min(count, 3)
    rows = -(-count // columns)
    figure, panels = subplots(rows, columns, (1 + 3.3 * columns, 3.1 * rows), **options)
    for panel in panels[count:]:
        panel.remove()
    return figure, panels[:count]


def plain(text: object) -> str:
    """Keep matplotlib from reading a name as mathematics, or a leading underscore as "hide me"."""
    return " " * str(text).startswith("_") + str(text).replace("$", r"\$")


def legend(figure: "Figure", *panels: Any) -> None:
    """Put the panels' legend below the figure, where it covers nothing."""
    if handles := [handle for panel in panels for handle in panel.get_legend_handles_labels()[0]]:
        labels = [handle.get_label() for handle in handles]
        columns = len(handles) if len(handles) <= 4 else 3
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


def scatter(panel: Any, across: Floats, up: Floats, outliers: Mask) -> None:
    """Draw the rows, smaller and fainter the more they are, and cross the outliers."""
    thinning = min((_SOLID_POINTS / max(len(across), 1)) ** 0.5, 1.0)
    size, raster = max(14 * thinning, 1.5), len(across) > MOST_POINTS
    style: dict[str, Any] = {
        "color": QUIET,
        "alpha": max(0.6 * thinning**0.5, 0.1),
        "linewidths": 0,
    }
    panel.scatter(across[~outliers], up[~outliers], size, rasterized=raster, **style)
    if outliers.any():
        style = {"color": OUTLIER, "marker": "x", "linewidths": max(thinning, 0.5)}
        size = max(2 * size, 8)
        panel.scatter(
            across[outliers], up[outliers], size, label="outlier", rasterized=raster, **style
        )
