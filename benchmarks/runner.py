"""Seeded, parallel replication."""

import sys
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from modalnls.core.parallel import run_tasks

Trial = Callable[[np.random.Generator], dict[str, float]]


@dataclass(frozen=True)
class Runner:
    """Runs a trial on independent draws. `draws`, if set, replaces each study's own number."""

    seed: int
    draws: int | None = None
    jobs: int = -1

    def run(self, label: str, trial: Trial, draws: int) -> pd.DataFrame:
        """Return a row for each draw; one that raised has `failed` = 1 and NaN elsewhere.

        The draws depend on the seed and the label alone, so trials with one label share them.
        """
        count = self.draws or draws
        seeds = np.random.SeedSequence([self.seed, zlib.crc32(label.encode())]).spawn(count)
        shown = label if sys.stderr.isatty() else None
        return pd.DataFrame(run_tasks(_attempt, trial, seeds, self.jobs, shown), dtype=float)


def _attempt(trial: Trial, seed: np.random.SeedSequence) -> dict[str, float]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return {"failed": 0.0, **trial(np.random.default_rng(seed))}
        except ValueError:
            return {"failed": 1.0}
