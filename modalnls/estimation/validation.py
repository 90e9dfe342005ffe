"""Cross-validation of alpha."""

from dataclasses import replace

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.estimation.methods import Tuned
from modalnls.estimation.parallel import run_tasks
from modalnls.estimation.path import Path
from modalnls.estimation.selection import Judge
from modalnls.estimation.solver import LOOSE, solve

FOLDS = 10


def assign_folds(pilot: Tuned, units: Indices | None) -> Indices:
    """Deal the used rows, or whole `units` of them, to folds in the order of their responses."""
    order = pilot.used.order
    folds = np.empty(len(order), dtype=int)
    if units is None:
        folds[order] = np.arange(len(order))
    else:
        codes = np.unique(units[pilot.kept], return_inverse=True)[1]
        first_seen = np.unique(codes[order], return_index=True)[1]
        folds = np.argsort(np.argsort(first_seen))[codes]
    return folds % FOLDS


def cross_validate(path: Path, alphas: list[float], folds: Indices) -> tuple[int, Floats]:
    """Return the chosen alpha's place, and each alpha's summed loss on rows held out.

    The choice is the largest alpha whose loss is within one standard error of the least.
    """
    outcomes = run_tasks(_held_out_losses, (path, alphas, folds), np.unique(folds).tolist())
    losses = np.nan_to_num(np.array(outcomes), nan=np.inf, posinf=np.inf)
    totals = losses.sum(axis=0)
    excess = losses - losses[:, [totals.argmin()]]
    error = excess.std(axis=0, ddof=1) * np.sqrt(len(losses))
    close = np.flatnonzero(excess.sum(axis=0) <= error + 1e-6 * totals.min())
    return int(close[-1] if len(close) else totals.argmin()), totals


def _held_out_losses(shared: tuple[Path, list[float], Indices], fold: int) -> list[float]:
    path, alphas, folds = shared
    held_out = folds == fold
    with np.errstate(all="ignore"):
        pilot, terms = path.pilot, path.terms
        training, test = pilot.used.subset(np.flatnonzero(~held_out)), pilot.used.subset(held_out)
        solution = solve(training, pilot.loss, pilot.beta, pilot.free, tolerance=LOOSE)
        everyone = np.ones(len(training), dtype=bool)
        pilot = replace(pilot, sample=training, kept=everyone, solution=solution)
        path, judge = replace(path, pilot=pilot), Judge(pilot, terms, np.zeros(len(terms)))
        losses, beta = [], solution.beta
        for alpha in alphas:
            beta = path.solve(alpha, beta, tolerance=LOOSE).beta
            refit = judge.refit(terms.closed(terms.nonzero(beta)), beta)
            losses.append(float(pilot.loss.terms(test.residuals(refit.beta)).rho.sum()))
        return losses
