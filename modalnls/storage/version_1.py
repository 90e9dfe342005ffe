"""Reads a document of format 1, by restating it in format 2. Nothing here may change."""

from typing import Any

import numpy as np
from scipy import optimize

from modalnls._typing import Mask
from modalnls.core.algebra import median
from modalnls.core.fit import Fit
from modalnls.data.formula.scope import UNTYPED
from modalnls.estimators.scale import MAD_TO_SD


def least_squares_outliers(fit: Fit) -> Mask:
    """Format 1 took the M-scale of the residuals, with those past 4.2 scales faded out."""
    rows, fitted = fit.problem.rows, len(fit.free)
    sizes = np.abs(fit.residuals)
    fades = len(sizes) - fitted >= 15

    def excess(log_scale: float) -> float:
        squares = np.minimum((sizes / np.exp(log_scale)) ** 2, 400.0)
        shares = np.exp(-((squares / 4.2**2) ** 6) * fades)
        half = max(shares.sum(), len(sizes) / 2) / 2 + min(fitted / 4, (len(sizes) - 1) / 2)
        return float(half - shares @ np.exp(-1.5 * squares))

    # The root is the one that is reached from the MAD.
    here = np.log(max(MAD_TO_SD * median(sizes), rows.resolution))
    step = 0.1 * np.sign(excess(here))
    while excess(here + step) * step > 0 and here > np.log(rows.resolution):
        here += step
    root = optimize.brentq(excess, here, here + step) if excess(here + step) * step < 0 else here
    return np.asarray(np.abs(fit.residuals) > 3.5 * max(np.exp(root), rows.resolution))


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Return the same fit, with the meaning that it had, as a document of format 2."""
    data: dict[str, Any]
    data, fit = (
        {**document["data"], "weights name": None, "absorbed": None, "sampling": False},
        dict(document["fit"]),
    )
    if "formula" in data:
        # The mark is one of the formula's constants, so it is saved again with them.
        data |= {"drop_cols": None, "constants": [*data["constants"], [UNTYPED, True]]}
    name, dependence, nothing = fit["cov type"], fit.pop("dependence"), np.zeros((0, 0))
    if dependence is not None:
        fit["cov type"] = {"order": None, **dependence}
        if dependence["kind"] == "clusters":
            fit["cov type"] |= {"order": 1, "called": "cluster"}
    elif name == "nonrobust":
        fit["cov type"] = {"kind": "classical"}
    else:
        fit["cov type"] = {"kind": "heteroskedastic", "order": int(name.removeprefix("HC"))}
    if spread := fit["spread"]:
        # It was exp(exponent * (level - centre)), in one feature of the fitted value.
        feature = {
            name: np.array([spread[name]], dtype=float) for name in ("typical", "low", "high")
        }
        fit["spread"] = feature | {
            "kind": "spread",
            "sources": np.array([-1]),
            "offsets": np.array([spread["offset"]], dtype=float),
            "terms": np.array([0]),
            "coefficients": np.array([spread["exponent"]], dtype=float),
            "constant": -spread["exponent"] * spread["centre"],
        }
    blind = {"kind": "blind spots", "directions": nothing, "to_parameters": nothing}
    freedom = {"kind": "freedom", "typical": fit["covariance"]["df"]}
    fit |= {
        "covariance": fit["covariance"]
        | {"blind": blind, "freedom": freedom, "added": 0, "responsible": []},
        "allowance": False,
        "effects": None,
        "first stages": [],
        "sampling": False,
        "errors": {
            "kind": "error law",
            "scale": fit["scale"],
            "spread": fit["spread"],
            "rows": 0,
            "quantiles": np.zeros(0),
        },
        "untested": [],
        "typical weight": 1.0,
    }
    if fit["loss"]["kind"] == "squared loss":
        fit["outliers"] = "format 1"
    return {**document, "version": 2, "data": data, "fit": fit}
