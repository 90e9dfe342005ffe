"""The bootstrap, which repeats the whole procedure on resampled rows."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from modalnls._typing import Floats
from modalnls.core.parallel import run_tasks
from modalnls.estimators.procedure import Procedure
from modalnls.exceptions import EstimationError
from modalnls.functions.user import raise_own_error
from modalnls.inference.covariances import CovarianceType
from modalnls.postfit.record import Record

#: The parameters, and what was kept, with NaN where a draw says nothing.
Replicate = tuple[Floats, Floats]


def replicates(
    record: Record, kind: CovarianceType, reps: int, seed: Any, n_jobs: int | None, progress: bool
) -> dict[int, Replicate]:
    """Return the replicates that succeeded, by their numbers. `kind` draws the rows."""
    procedure, fit = record.procedure, record.fit
    procedure = replace(procedure, options=replace(procedure.options, cov_type=kind))
    if fit.problem.g.has_local_optima:
        # The draws must land on this solution, not on one with its parameters swapped.
        procedure = replace(procedure, start=replace(procedure.start, hint=fit.beta))
    if isinstance(seed, np.random.Generator):
        seed = seed.integers(2**63)
    shared = procedure, record.parameters.values(fit.beta)
    seeds = np.random.SeedSequence(seed).spawn(reps)
    outcomes = run_tasks(_replicate, shared, seeds, n_jobs, "bootstrap" if progress else None)
    return {rep: outcome for rep, outcome in enumerate(outcomes) if outcome is not None}


def _replicate(shared: tuple[Procedure, Floats], seed: np.random.SeedSequence) -> Replicate | None:
    original, reference = shared
    random, start = np.random.default_rng(seed), original.start
    rows, kind = original.options.cov_type.resample(len(original.problem), random)
    levels = [np.flatnonzero(np.isin(rows, level)) for level in start.factor_levels]
    procedure = replace(
        original,
        problem=original.problem.subset(rows),
        start=replace(start, factor_levels=levels),
        options=replace(original.options, cov_type=kind),
    )
    with np.errstate(all="ignore"):
        with suppress(EstimationError, np.linalg.LinAlgError):
            if procedure.is_feasible() and (found := procedure.run()).fit.solution.converged:
                parameters = procedure.parameters(found.fit)
                params = parameters.values(found.fit.beta, reference).copy()
                selected = parameters.selected(found.fit).astype(float)
                # A rare level may be absent from a draw, which then says nothing about it.
                unknown = np.flatnonzero(parameters.undetermined(found.pilot or found.fit))
                params[unknown] = selected[unknown] = np.nan
                return params, selected
        if procedure.problem.g.has_local_optima and start.hint is not None:
            # The solver takes g's errors for the edge of its domain, but the hint is the fit.
            raise_own_error(procedure.problem.g, procedure.problem.rows.X, start.hint)
    return None
