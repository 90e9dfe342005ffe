"""The source of every random draw that the tests make for their data.

``pytest --seed-shift N`` gives each of them another stream. A test must pass at any shift, so it
asserts an identity, a rate over several draws, or something that holds by a wide margin.
"""

import numpy as np

shift = 0  # Set by conftest.py before any test module is imported.


def generator(seed=0):
    """Return the stream for a seed. No two pairs of seed and shift share one."""
    return np.random.default_rng([seed, shift])


def assert_rate(trial, rate=0.95):
    """Assert that `trial(rng)` is true in this share of the draws, by Wald's sequential test.

    A method that has the rate fails this in under 1 run of 1,000. One with eight times the odds of
    a miss, such as 0.70 for 0.95, passes in under 1 run of 20. The trial asserts whatever must
    always hold, and returns what chance can spoil.
    """
    poor = rate / (rate + 8 * (1 - rate))
    outcomes, odds = [], 1.0
    while odds < 20:
        outcomes.append(bool(trial(generator(len(outcomes)))))
        odds *= rate / poor if outcomes[-1] else (1 - rate) / (1 - poor)
        assert odds > 1e-3, f"{sum(outcomes)} of {len(outcomes)} draws, where {rate} is claimed"
