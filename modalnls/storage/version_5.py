"""Reads a document of format 5, by restating it in format 6. Nothing here may change."""

from typing import Any


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Return the same fit, with the meaning that it had, as a document of format 6.

    Its intervals were Wald's. Unless `start` named a callable's parameters, each belonged to the
    column in its place. A CES was not normalized.
    """
    model = document["model"] | {"fixed": [], "origin": None}
    if "names" in model:
        count = len(model["names"])
        model["columns"] = [None] * count if model["named by start"] else list(range(count))
    data = document["data"] | {"offset": None, "series": None}
    fit = document["fit"] | {"profiled": False}
    return {**document, "version": 6, "model": model, "data": data, "fit": fit}
