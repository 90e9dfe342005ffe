"""Bootstrap draws, and their summaries."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from modalnls._typing import Floats
from modalnls.exceptions import ConvergenceWarning
from modalnls.postfit.reported import Reported
from modalnls.postfit.resampling import Replicate
from modalnls.results.render import Summary, Table, check_level, number


@dataclass(frozen=True)
class Bootstrap:
    """The replicates of a fit, each with its own tuning and selection.

    Attributes
    ----------
    params : array_like, shape (reps - n_failed, k)
        The draws.
    bse, selection_frequency : array_like, shape (k,)
        The draws' standard deviation, and the share in which each parameter was kept.
    function_selection_frequency : array_like
        For the single-index model, the same share for each coefficient function.
    n_failed : int
        The replicates that did not converge, and are left out.
    """

    draws: pd.DataFrame
    selections: pd.DataFrame
    estimates: Floats
    n_failed: int
    unit: str
    labelled: bool

    def _wrap(self, table: Any) -> Any:
        return table if self.labelled else table.to_numpy()

    @property
    def params(self) -> Any:
        return self._wrap(self.draws)

    @property
    def bse(self) -> Any:
        return self._wrap(self.draws.std())

    @property
    def selection_frequency(self) -> Any:
        return self._wrap(self.selections.iloc[:, : len(self.estimates)].mean())

    @property
    def function_selection_frequency(self) -> Any:
        return self._wrap(self.selections.iloc[:, len(self.estimates) :].mean())

    def cov_params(self) -> Any:
        """Return the draws' covariance."""
        return self._wrap(self.draws.cov())

    def conf_int(self, alpha: float = 0.05) -> Any:
        """Return percentile intervals."""
        tails = [check_level(alpha) / 2, 1 - alpha / 2]
        return self._wrap(self.draws.quantile(tails).T.set_axis([0, 1], axis=1))

    def summary(self, alpha: float = 0.05) -> Summary:
        """Tabulate the estimates with their bootstrap errors, intervals and selection shares."""
        rows = [["", "coef", "std err", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]", "kept"]]
        numbers = np.column_stack([self.estimates, self.bse, self.conf_int(alpha)])
        for name, values, kept in zip(self.draws, numbers, self.selection_frequency, strict=True):
            rows.append([str(name), *map(number, values), f"{kept:.0%}"])
        note = f"Percentile intervals from {len(self.draws)} random weightings of {self.unit}"
        return Summary([Table(rows)], [f"{note}; {self.n_failed} more failed."])


def tabulate(
    done: dict[int, Replicate], reps: int, reported: Reported, selectable: list[str], unit: str
) -> Bootstrap:
    """Label the replicates that succeeded, of `reps` that were tried."""
    if len(done) < 2:
        raise ValueError(f"{reps - len(done)} of {reps} bootstrap replicates failed to converge.")
    if len(done) < reps:
        message = f"{reps - len(done)} of {reps} bootstrap replicates failed, and are left out."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    params, kept = (np.array(part) for part in zip(*done.values(), strict=True))
    draws = pd.DataFrame(
        np.where(reported.unidentified, np.nan, params), list(done), reported.names
    )
    selections = pd.DataFrame(kept, list(done), selectable)
    return Bootstrap(draws, selections, reported.params, reps - len(done), unit, reported.labelled)
