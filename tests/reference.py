"""Other people's data and results, found through MODALNLS_REFERENCE."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

ROOT = os.environ.get("MODALNLS_REFERENCE")
needs_reference = pytest.mark.skipif(not ROOT, reason="MODALNLS_REFERENCE is not set")


def read(name):
    return pd.read_csv(Path(ROOT) / name)


def _entries(name):
    return json.loads((Path(ROOT) / name).read_text("utf-8")) if ROOT else []


def cases(*kinds, having=None):
    chosen = [
        c for c in _entries("values.json") if c["kind"] in kinds and (not having or having in c)
    ]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def nist_problems():
    problems = _entries("nist/problems.json")
    return pytest.mark.parametrize("problem", problems, ids=[p["name"] for p in problems])


def build(model, case, **arguments):
    """The case's model; its parameters are b1, b2, ..."""
    data = read(case["data"])
    start = case.get("start", [0.0] * len(case["values"]["coef"]))
    if "weights" in case:
        arguments["weights"] = data.eval(case["weights"])
    return model.from_formula(
        f"{case['response']} ~ {case['model']}",
        data,
        start={f"b{j + 1}": value for j, value in enumerate(start)},
        **arguments,
    )
