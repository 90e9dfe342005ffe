"""Reads a document of format 1, by restating it in format 2. Nothing here may change."""

from typing import Any

import numpy as np

from modalnls.data.formula.scope import UNTYPED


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
    return {**document, "version": 2, "data": data, "fit": fit}
