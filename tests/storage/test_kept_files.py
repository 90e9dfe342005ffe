"""Every public attribute of every kept file, beside what the release that wrote it gives.

attributes.json has `attributes` of each file, as computed by that release. Never change an entry.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from modalnls import load

SAVED = Path(__file__).parents[1] / "models" / "saved"
ATTRIBUTES = """
alpha allowance bandwidth bse converged cov_params conf_int df_model df_params df_resid
df_resid_inference fittedvalues form_test index_values intercepts nobs objective omega outlier_share
outliers params params_penalized path path_params predict pvalues quantile_weights quantiles resid
row_scale rsquared_robust scale selected selected_functions separated tvalues typical_weight weights
xi"""


def digest(values):
    """A few sums that any change of a value or of their order moves."""
    values = np.nan_to_num(np.asarray(values, dtype=float).ravel(), nan=7, posinf=11, neginf=13)
    weights = np.sqrt(np.arange(len(values)))
    return [len(values), *((np.abs(values) + share * values) @ (1 + weights) for share in (0, 0.5))]


def attributes(result):
    found = {name: getattr(result, name) for name in ATTRIBUTES.split() if hasattr(result, name)}
    found = {name: value() if callable(value) else value for name, value in found.items()}
    found["bands"] = result.get_prediction().summary_frame()
    found["effects"] = [v for own in getattr(result, "fixef", dict)().values() for v in own]
    texts = [result.cov_type, *(f"{type(w).__name__}: {w}" for w in result.findings)]
    return {name: digest(value) for name, value in found.items()}, texts


def lags(X, b):
    """The g of the files in own_function."""
    weights = np.exp(b[2] * np.arange(3))
    return b[0] + b[1] * X @ weights / weights.sum()


# The first release could not read this file without its namespace.
@pytest.mark.parametrize(
    "path",
    sorted(set(SAVED.rglob("*.npz")) - {SAVED / "version_1_formula_map.npz"}),
    ids=lambda path: path.stem,
)
def test_a_kept_file_opens_whole(path, tmp_path):
    numbers, texts = json.loads((SAVED / "attributes.json").read_text("utf-8"))[path.stem]
    g = lags if path.parent.name == "own_function" else None
    load(path, g, trusted=True).save(tmp_path / "fit")
    for each in (path, tmp_path / "fit"):
        found, words = attributes(load(each, g, trusted=True))
        assert words == texts
        for name, expected in numbers.items():
            assert_allclose(found[name], expected, rtol=1e-7, err_msg=name)
