"""Reads a document of format 3, by restating it in format 4. Nothing here may change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modalnls._typing import Floats
from modalnls.core.spread import SpreadModel

_MOST_CELLS = 10**8


@dataclass(frozen=True, eq=False)
class SpreadWithControls:
    """A control function's `spread`, whose X had the controls before the absorbed factors."""

    spread: SpreadModel
    controls: int
    factors: int

    def relative(self, X: Floats, fitted: Floats, root_weights: Floats) -> Floats:
        """Return v, with the controls at zero."""
        X = np.insert(X, [X.shape[1] - self.factors] * min(self.controls, X.shape[1]), 0.0, axis=1)
        return self.spread.relative(X, fitted, root_weights)

    def follows(self, names: Sequence[str]) -> list[str]:
        """Name what it follows."""
        return ["the first stage's residual or the columns"]

    def __str__(self) -> str:
        return str(self.spread)


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Return the same fit, with the meaning that it had, as a document of format 4.

    Its allowance was the last columns of the root. It covered the kept parameters alone, and
    always counted in full.
    """
    fit = document["fit"] | {
        "fitted with controls": None,
        "default tests": [],
        "penalty's curvature": None,
    }
    fit["errors"] = fit["errors"] | {"parameters": len(fit["selected"])}
    data = document["data"] | {"instruments": None}
    if fit["first stages"]:
        fit = _without_controls(fit, len(data["absorbed"]["factors"]) if data["absorbed"] else 0)
    old = fit["covariance"]
    root, added = np.hsplit(old["root"], [old["root"].shape[1] - old["added"]])
    if len(old["unidentified"]) * added.shape[1] > _MOST_CELLS:
        raise IndexError("the covariance has an impossible size")
    allowance, nothing = np.zeros((len(old["unidentified"]), added.shape[1])), np.zeros(0, int)
    allowance[old["estimated"]] = added
    new = {"root": root, "allowance": allowance, "dropped": nothing, "twins": nothing}
    fit["covariance"] = old | new | {"ramp": [-1.0, 0.0]}
    return {**document, "version": 4, "narrowed": False, "data": data, "fit": fit}


def _without_controls(fit: dict[str, Any], factors: int) -> dict[str, Any]:
    """Take out a control function's last parameters, whose columns were zero in predictions."""
    count, old = len(fit["first stages"]), fit["covariance"]
    size = len(fit["params"]) - count
    shown = old["estimated"] < size
    new = {name: fit[name][:size] for name in ("params", "params penalized", "shrunk")}
    new["selected"] = fit["selected"][fit["selected"] < size]
    new |= {"fitted": None, "fitted with controls": fit["fitted"]}
    blind = old["blind"]["to_parameters"]
    new["covariance"] = old | {
        "root": old["root"][shown],
        "estimated": old["estimated"][shown],
        "unidentified": old["unidentified"][:size],
        "one_row": old["one_row"][:size],
        "blind": old["blind"] | {"to_parameters": blind[shown] if blind.size else blind},
    }
    wrapper = {"kind": "spread with controls", "controls": count, "factors": factors}
    new["spread"], spread = (
        s and wrapper | {"spread": s} for s in (fit["spread"], fit["errors"]["spread"])
    )
    new["errors"] = fit["errors"] | {"spread": spread}
    if fit["effects"]:
        # The effects followed the controls' coefficients. The part of those errors that goes with
        # the slopes' joins the slopes, and the rest joins the effects' variances.
        levels, slopes, variances = fit["effects"]
        along = np.zeros((count, size))
        kept, hidden = old["root"][shown], old["root"][~shown]
        along[:, old["estimated"][shown]] = np.linalg.lstsq(kept.T, hidden.T, rcond=None)[0].T
        rest = slopes[:, size:] @ (hidden - along[:, old["estimated"][shown]] @ kept) / fit["scale"]
        own = slopes[:, :size] + slopes[:, size:] @ along
        levels = levels - slopes @ fit["params"] + own @ new["params"]
        new["effects"] = [levels, own, variances + (rest**2).sum(axis=1)]
    return fit | new
