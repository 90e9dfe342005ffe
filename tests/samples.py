"""Data that several test modules draw, and comparisons that they share."""

from dataclasses import replace

import numpy as np
import pandas as pd


def make_survey(rng):
    """A cross-section with a factor, a dummy, two noise columns and clusters.

    The noise columns z1 and z2 keep only a fifth of their chance correlation with the response,
    the errors and the other columns, so selection drops them in any draw.
    """
    n = 240
    frame = pd.DataFrame(rng.normal(size=(n, 4)), columns=["x1", "x2", "z1", "z2"])
    frame["region"] = rng.choice(["east", "north", "west"], n)
    frame["union"] = rng.integers(0, 2, n)
    frame["firm"], frame["year"] = np.repeat(np.arange(24), 10), np.tile(np.arange(10), 24)
    frame["w"] = rng.uniform(0.5, 2, n)
    X = np.column_stack([np.ones(n), frame.x1, frame.x2, frame.union, frame.region == "west"])
    mean, errors = np.exp(X @ [1, 0.4, -0.3, 0.3, 0.4]), 0.5 * rng.normal(size=n)
    frame["y"] = mean + errors
    others = np.column_stack([X, mean, errors, mean * errors])
    noise = frame[["z1", "z2"]].to_numpy()
    frame[["z1", "z2"]] = noise - 0.8 * projection(noise, others)
    return frame


def projection(values, X):
    return X @ np.linalg.lstsq(X, values, rcond=None)[0]


def restricted(draw, selected):
    """The same data with only the selected columns."""
    return replace(draw, X=draw.X[:, selected], truth=draw.truth[selected])


def near(actual, expected, atol=0.0, rtol=0.0):
    return np.allclose(actual, expected, rtol=rtol, atol=atol)
