import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def small():
    """Six rows on which a*exp(b*x) has a = 2.0404 (0.0921) and b = 0.19515 (0.00944)."""
    return pd.DataFrame({"x": np.arange(1.0, 7), "y": [2.5, 2.9, 3.8, 4.3, 5.6, 6.5]})


@pytest.fixture
def survey():
    """A cross-section with a factor, a dummy, two noise columns and clusters."""
    rng = np.random.default_rng(5)
    n = 240
    frame = pd.DataFrame(rng.normal(size=(n, 4)), columns=["x1", "x2", "z1", "z2"])
    frame["region"] = rng.choice(["east", "north", "west"], n)
    frame["union"] = rng.integers(0, 2, n)
    frame["firm"], frame["year"] = np.repeat(np.arange(24), 10), np.tile(np.arange(10), 24)
    frame["w"] = rng.uniform(0.5, 2, n)
    index = 1 + 0.4 * frame.x1 - 0.3 * frame.x2 + 0.3 * frame.union + 0.4 * (frame.region == "west")
    frame["y"] = np.exp(index) + 0.5 * rng.normal(size=n)
    return frame
