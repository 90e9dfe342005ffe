"""Marginal effects with their delta-method covariance."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modalnls._typing import Floats, Mask
from modalnls.exceptions import unknown
from modalnls.postfit.margins.effects import Effects
from modalnls.postfit.record import Record

METHODS = {"dydx": "dy/dx", "eyex": "d(lny)/d(lnx)", "dyex": "dy/d(lnx)", "eydx": "d(lny)/dx"}
PLACES = {"overall": "averaged over the rows", "mean": "at the means", "median": "at the medians"}


def marginal_effects(
    record: Record, at: Any, method: str, atexog: Mapping[str, Any] | None, dummy: bool
) -> tuple[list[str], Floats, Floats, list[str], Floats]:
    """Return the effects' names, values, covariance, notes, and degrees of freedom."""
    if isinstance(at, Mapping):
        at, atexog = "overall", {**at, **(atexog or {})}
    for name, value, known in (("at", at, PLACES), ("method", method, METHODS)):
        if not isinstance(value, str) or value not in known:
            raise ValueError(unknown(f"value for {name}:", value, known))
    record = record.whole or record
    covariance, left_out = record.covariance, _bad_leverage(record)
    margins = Effects(record, ~left_out, method)
    if not (effects := margins.compute(at, atexog or {}, dummy)):
        raise ValueError(" ".join(margins.notes) or "The model has no variables that vary.")
    table = np.array(list(effects.values()))
    if not np.isfinite(table).all():
        name = list(effects)[int(np.isfinite(table).all(axis=1).argmin())]
        raise ValueError(f"The effect of {name!r} by method={method!r} is not finite in some rows.")
    variance, gradients = covariance.of(table[:, 1:])
    # Like a dropped coefficient, a dropped variable has no error.
    matrix = variance.matrix(variance.shares * gradients.any(axis=1))
    notes = [f"Marginal effects ({METHODS[method]}) on {record.data.response}, {PLACES[at]}."]
    notes += margins.notes
    if atexog:
        notes.append(f"Held fixed: {', '.join(f'{k} = {v}' for k, v in atexog.items())}.")
    if left_out.any():
        notes.append(f"{left_out.sum()} outliers far out in the columns are left out.")
    if (unseen := covariance.blind.marks(gradients)).any():
        matrix[unseen] = matrix[:, unseen] = np.nan
        notes.append("An effect that rests on a single cluster or row has no standard error.")
    return list(effects), table[:, 0], matrix, notes, covariance.freedom.single(gradients)


def _bad_leverage(record: Record) -> Mask:
    """Mark the outliers whose fit is less certain than any other row's."""
    fit = record.fit
    rejected = record.outliers & (fit.weights < 0.01)
    if not rejected.any() or rejected.all():
        return np.zeros_like(rejected)
    variance = fit.prediction_variance()
    remote = variance > variance[~rejected].max()
    return rejected & (remote | ~(np.abs(fit.fitted) < 1e140))
