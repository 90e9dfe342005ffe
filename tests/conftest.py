import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

from tests import seeds
from tests.samples import make_survey
from tests.seeds import generator

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--seed-shift", type=int, default=0, metavar="N", help="draw other random data (N >= 0)"
    )


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):
        # The workers inherit this. Their BLAS threads would otherwise fight for the same cores.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        config.option.dist = "worksteal"
    seeds.shift = config.getoption("--seed-shift")
    if seeds.shift < 0:
        raise pytest.UsageError("--seed-shift must not be negative")


@pytest.fixture
def rng():
    return generator(0)


@pytest.fixture
def small():
    """Six rows on which a*exp(b*x) has a = 2.0404 (0.0921) and b = 0.19515 (0.00944)."""
    return pd.DataFrame({"x": np.arange(1.0, 7), "y": [2.5, 2.9, 3.8, 4.3, 5.6, 6.5]})


@pytest.fixture
def survey():
    return make_survey(generator(5))
