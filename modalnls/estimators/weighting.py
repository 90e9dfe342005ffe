"""Telling precision weights from sampling weights, by whether the residuals' sizes follow them."""

import numpy as np
import pandas as pd

from modalnls.core.algebra import median
from modalnls.core.fit import Fit

# The standard deviation of log|z| for a normal z.
_LOG_SIZE_NOISE = 1.11
# Weights are not precisions if this share of the spread that they claim is missing, at this
# t-value.
_MISSING, _CLEARLY = 0.25, 3.0


def follows_weights(fit: Fit) -> bool:
    """Regress the log of each weighted residual's size on the log of the weight's root.

    The slope is 0 for true precisions, and 1 for weights that say nothing about the errors.
    """
    rows = fit.problem.rows
    roots, residuals = rows.root_weights[fit.kept], pd.Series((rows.y - fit.fitted)[fit.kept])
    # Strata that the fit misses as a whole would look noisy, so each is taken about its own median.
    strata = np.searchsorted(np.quantile(roots, [0.25, 0.5, 0.75]), roots)
    sizes = (residuals - residuals.groupby(strata).transform("median")).abs().to_numpy()
    logs = np.log(roots) - np.log(roots).mean()
    # A fit can pass through a row, whose logarithm must not decide.
    least = 0.05 * min(median(sizes * roots), median(sizes) * roots.min()) + rows.resolution
    values = np.log(np.clip(np.nan_to_num(sizes * roots), least, 1e100))
    slope = logs @ values / max(logs @ logs, 1e-300)
    return not (slope > _MISSING and slope * np.sqrt(logs @ logs) > _CLEARLY * _LOG_SIZE_NOISE)
