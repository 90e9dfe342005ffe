"""The source of every random draw that the tests make for their data.

``pytest --seed-shift N`` gives each of them another stream. A test must pass at any shift, so it
asserts an identity, a rate over several draws, or something that holds by a wide margin.
"""

import numpy as np

shift = 0  # Set by conftest.py before any test module is imported.


def generator(seed=0):
    """Return the stream for a seed. No two pairs of seed and shift share one."""
    return np.random.default_rng([seed, shift])


def mostly(trial, draws=5):
    """Say whether `trial(rng)` is true in most of `draws` draws, stopping once that is decided.

    The trial asserts whatever must always hold, and returns what chance can spoil. Five draws
    suit an event that fails up to 3% of the time, seven 6%, and eleven 12%: each then gives a
    false alarm in under 1 run of 2,000.
    """
    outcomes = []
    while max(outcomes.count(True), outcomes.count(False)) <= draws // 2:
        outcomes.append(bool(trial(generator(len(outcomes)))))
    return outcomes[-1]
