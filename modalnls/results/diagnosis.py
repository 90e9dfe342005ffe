"""What makes a fit doubtful. Each finding is a warning, and a note in the summary."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from modalnls._typing import Indices, Mask
from modalnls.estimation.losses import Modal, Squared
from modalnls.estimation.methods import Tuned
from modalnls.estimation.moments import Moments
from modalnls.estimation.scale import find_mass_point
from modalnls.estimation.terms import Terms
from modalnls.exceptions import (
    BoundaryWarning,
    ConvergenceWarning,
    ExactFitWarning,
    IdentificationWarning,
    MassPointWarning,
    ModalNLSWarning,
    listing,
)
from modalnls.inference.dependence import Clusters
from modalnls.inference.sandwich import FULL_LEVERAGE, Linearization, on_bound, unidentified

if TYPE_CHECKING:
    from modalnls.results.fitted import Fitted

# A row with less weight than this has no say.
_REJECTED = 0.05
# Smaller clusters are often all outliers by chance.
_SMALLEST_CLUSTER = 5
# A level with a parameter of its own always keeps a row or two, wherever they happen to lie.
_MOST = 0.8
# In scales. A coefficient on its way to minus infinity is stopped by the tolerance, near here.
_EXACT = 1e-5


def is_exact(fit: Tuned) -> bool:
    """Say whether the residual scale is mere rounding."""
    # A robust scale stops at the resolution; that of least squares goes on down.
    limit = 0.01 if isinstance(fit.loss, Squared) else 1.001
    return fit.scale <= limit * fit.used.resolution


def diagnose(results: "Fitted", particular: Iterable[ModalNLSWarning]) -> list[ModalNLSWarning]:
    """List the findings, the gravest first, with those that are particular to the model."""
    return [
        *_convergence(results),
        *particular,
        *_blind_spots(results),
        *_rows(results),
        *_response(results),
    ]


def _solver_names(results: "Fitted") -> Any:
    return np.array(results.model.solver_names(results.fit.sample.g), dtype=object)


def _convergence(results: "Fitted") -> Iterator[ModalNLSWarning]:
    if not results.converged:
        yield ConvergenceWarning(
            "The fit did not converge: the optimality conditions do not hold at this estimate. "
            "Try another start or bounds, and check that the data can determine each parameter."
        )


def parameter_findings(results: "Fitted") -> Iterator[ModalNLSWarning]:
    """Find the parameters that are not identified, or on a bound."""
    names, covariance = _solver_names(results), results.covariance
    if (tangled := names[covariance.unidentified]).size:
        problem = "are not separately identified" if len(tangled) > 1 else "is not identified"
        yield IdentificationWarning(
            f"{listing(tangled)} {problem}: other values give the same fit, so there is no "
            "standard error. Remove or fix a parameter, or try another start."
        )
    elif (tangled := names[_tangled_before_selection(results)]).size:
        yield IdentificationWarning(
            f"{listing(tangled)}: not separately identified in the full model, so it is arbitrary "
            "which of them selection kept."
        )
    if (bound := names[on_bound(results.fit)]).size:
        yield BoundaryWarning(
            f"{listing(bound)}: the estimate is at its bound, where the usual tests do not apply. "
            "The other standard errors treat it as fixed."
        )


def _tangled_before_selection(results: "Fitted") -> Indices:
    pilot, fit = results.estimate.pilot, results.fit
    if pilot is not None and len(pilot.free) < len(pilot.beta):
        # A grown pilot never held every column, so look for twins of those that were kept.
        moments = Moments.at(fit, Terms(len(fit.beta)), fit.free, fit.beta)
        twins = (moments.left == 0) & (moments.explained != 0).any(axis=0)
        twins[fit.free] = False
        share = np.abs(moments.explained[:, twins])
        partners = fit.free[(share > 1e-6 * share.max(axis=0, initial=0)).any(axis=1)]
        return np.union1d(partners, np.flatnonzero(twins))
    if pilot is None or not pilot.sample.g.has_local_optima:
        return np.zeros(0, dtype=int)
    return unidentified(pilot)


def _cluster_name(results: "Fitted", way: int, code: int) -> str:
    clusters = results.kind.dependence
    assert isinstance(clusters, Clusters)
    if not clusters.labels:
        return f"cluster {code + 1} of set {way + 1}"
    return f"{clusters.labels[way].name} = {clusters.labels[way][code]}"


def cluster_effects(results: "Fitted") -> Mask:
    """Mark the parameters with no error that are just the clusters' own, and beside the point."""
    clusters, unseen = results.kind.dependence, results.covariance.unseen
    if not isinstance(clusters, Clusters) or not hasattr(results.model, "intercepts"):
        return np.zeros_like(unseen)
    incidental = np.ones_like(unseen)
    for term in results.layout.terms:
        many = len(term.positions) >= max(min(clusters.counts) - 1, 2)
        incidental[term.positions] = many | results.model.intercepts[term.positions]
    incidental[list(results.model.terms.focus)] = False
    return unseen & incidental & ~incidental[results.fit.free].all()


def _blind_spots(results: "Fitted") -> Iterator[ModalNLSWarning]:
    clusters, covariance = results.kind.dependence, results.covariance
    unseen = covariance.unseen & ~cluster_effects(results)
    if not isinstance(clusters, Clusters) or not unseen.any():
        return
    linear, sources = Linearization(results.fit, covariance.estimated), []
    inside = linear.to_parameters[unseen[covariance.estimated]]
    inside /= np.linalg.norm(inside, axis=1, keepdims=True)
    for way, codes in enumerate(clusters.codes):
        for code, directions in linear.determined_by(codes).items():
            share = ((inside @ directions) ** 2).sum()
            sources.append((-share, _cluster_name(results, way, code)))
    named = [name for share, name in sorted(sources) if share < 0.1 * min(sources)[0]]
    names = listing(dict.fromkeys(_solver_names(results)[unseen]))
    yield IdentificationWarning(
        f"No standard error is given for {names}: each rests on what a single cluster alone "
        f"determines ({listing(named)}), where the clustered variance is zero by construction. "
        "An effect must vary within, or between, several clusters."
    )


def _rows(results: "Fitted") -> Iterator[ModalNLSWarning]:
    data, covariance = results.model.dataset, results.covariance
    lone = np.flatnonzero(covariance.leverage > FULL_LEVERAGE)
    if len(lone):
        rows = listing([*map(data.rows.describe, lone[:8]), *lone[8:]])
        resting = listing(dict.fromkeys(_solver_names(results)[covariance.one_row])) or "the fit"
        yield IdentificationWarning(
            f"Leverage is 1 in {rows}: the fit passes through such a row whatever its value, so "
            f"the data cannot check the standard error of {resting}."
        )
    flat = np.abs(results.fit.sample.residuals(results.fit.beta)) < _EXACT * results.scale
    if not results.exact and (
        exact := [name for name, rows in data.levels.items() if len(rows) > 1 and flat[rows].all()]
    ):
        yield IdentificationWarning(
            f"The group with {listing(exact)} is fitted exactly, so its standard error means "
            "nothing. If its response is 0 throughout, its coefficient has no finite estimate."
        )
    rejected = results.weights < _REJECTED
    if not isinstance(results.fit.loss, Modal):
        return
    if rejected.mean() > 0.5 and getattr(results.settings.method, "bandwidth", "") != "mode":
        yield IdentificationWarning(
            f"The bandwidth rejects {rejected.sum()} of the {len(rejected)} rows, so the fit "
            "describes a minority of the data. Try a wider bandwidth or another start."
        )
        return
    rejected |= results.outliers
    lost = [name for name, rows in data.levels.items() if rejected[rows].mean() >= _MOST]
    if isinstance(clusters := results.kind.dependence, Clusters):
        for way, codes in enumerate(clusters.codes):
            gone = (np.bincount(codes, ~rejected) == 0) & (np.bincount(codes) >= _SMALLEST_CLUSTER)
            lost += [_cluster_name(results, way, code) for code in np.flatnonzero(gone).tolist()]
    if lost:
        yield IdentificationWarning(
            f"The group with {listing(lost)} is rejected: all or nearly all of its rows are "
            "outliers, so the fit says little about it."
        )


def _response(results: "Fitted") -> Iterator[ModalNLSWarning]:
    data = results.model.dataset
    if is_exact(results.fit):
        exact = int((~results.outliers).sum())
        yield ExactFitWarning(
            f"The fit is exact for most rows ({exact} of {len(data.y)}), so the scale is zero up "
            "to rounding and the standard errors mean nothing."
        )
    if results.fit.sample.mass_point is not None and (mass := find_mass_point(data.y)):
        yield MassPointWarning(
            f"{data.response} has a mass point: {mass[1] / len(data.y):.0%} of its values equal "
            f"{mass[0]:g}. A robust fit is drawn to it, and may say little about the other rows. "
            "Consider modelling the two parts separately."
        )
