"""Reads a document of format 4, by restating it in format 5. Nothing here may change."""

from typing import Any

import numpy as np


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Return the same fit, with the meaning that it had, as a document of format 5.

    Its outliers were not stored, but followed from its residuals. Its HAC took all the rows for
    one series.
    """
    data, fit = document["data"], document["fit"]
    fit = {"outliers": "by residuals", "symmetric bands": True, "path's cov type": None} | fit
    counted = fit["errors"]["parameters"] - len(fit["selected"])
    fit["controls"] = max(counted, 0) * (fit["fitted with controls"] is not None)
    if (kind := fit["cov type"])["kind"] == "autocorrelation":
        rows = np.arange(len(fit["kept rows"]))
        periods = rows if kind["order"] is None else np.argsort(kind["order"])
        fit["cov type"] = kind | {"periods": periods, "units": 0 * rows, "called": "HAC"}
    # Such a file counts the rows of levels that were never above 0, but does not say which.
    zeros = data["absorbed"]["dropped"].get("all zero") if data["absorbed"] else 0
    separated = ~data["used"] & (zeros == (~data["used"]).sum())
    data = data | {"separated": separated, "separation": None}
    return {**document, "version": 5, "data": data, "fit": fit}
