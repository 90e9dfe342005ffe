"""Which derivatives serve as instruments does not depend on the order of the rows."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from modalnls import PenalizedNLS


def test_an_alternating_treatment_gives_two_stage_least_squares():
    x, z, u = np.random.default_rng(0).normal(size=(3, 400))
    table = pd.DataFrame({"x": x, "z": z, "d": np.argsort(np.argsort(z + u)) // 200 * 1.0})
    table["y"] = 1 + x + 2 * table.d + u
    X, Z = (np.column_stack([np.ones(400), x, last]) for last in (table.d, z))
    paired = table.iloc[np.argsort(table.groupby("d").cumcount() * 2 + table.d)]
    for rows in (table, paired):
        model = PenalizedNLS.from_formula(
            "y ~ a + b * x + c * d + [d ~ z]", rows, start={"a": 1, "b": 1, "c": 1}
        )
        assert_allclose(model.fit(None).params, np.linalg.solve(Z.T @ X, Z.T @ table.y), rtol=1e-6)
