"""Reads a document of format 3, by restating it in format 4. Nothing here may change."""

from typing import Any

import numpy as np

from modalnls.storage.parts import check


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Return the same fit, with the meaning that it had, as a document of format 4.

    Its allowance was the last columns of the root. It covered the kept parameters alone, and
    always counted in full.
    """
    fit, old = document["fit"], document["fit"]["covariance"]
    root, added = np.hsplit(old["root"], [old["root"].shape[1] - old["added"]])
    size, nothing = len(old["unidentified"]), np.zeros(0, dtype=int)
    check(size * added.shape[1] <= 10**8, "the covariance")
    allowance = np.zeros((size, added.shape[1]))
    allowance[old["estimated"]] = added
    new = {"root": root, "allowance": allowance, "dropped": nothing, "twins": nothing}
    fit = fit | {"covariance": old | new | {"ramp": [-1.0, 0.0]}, "penalty's curvature": None}
    return {**document, "version": 4, "narrowed": False, "fit": fit}
