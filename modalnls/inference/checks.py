"""Tests of the model itself: the mean function's form, skewness, and nested comparisons."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices
from modalnls.estimation.algebra import solve_gram
from modalnls.estimation.methods import Tuned
from modalnls.inference.sandwich import CovarianceType, Linearization, factorize

# An added constant is offered as the cure only on evidence at this level.
_CURE_LEVEL = 0.001
_GROSS = 6.0


class FormTest(NamedTuple):
    """A RESET-type test. `constant_mends` says that an added constant explains the misfit."""

    statistic: float
    pvalue: float
    df: int
    constant_mends: bool = False


def reset_test(fit: Tuned, free: Indices, kind: CovarianceType) -> FormTest | None:
    """A robust score test for adding a cubic in the fitted values; None if there is no room."""
    fitted = np.nan_to_num(fit.sample.fitted(fit.beta))
    linear = Linearization(fit, free)
    # The powers are capped, or the few largest fitted values would decide the test alone.
    visible = fitted[linear.weight > 1e-3]
    if len(visible) < len(free) + 6:
        return None
    low, high = np.quantile(visible, [0.01, 0.99])
    if not high - low > 1e-9 * max(abs(low), abs(high)):
        return None
    level = (np.clip(fitted, low, high) - visible.mean()) / (high - low)
    extra = fit.sample.precision[:, None] * level[:, None] ** np.array([0, 2, 3])
    statistic, df = _score_test(linear, extra, kind)
    if not df:
        return None
    constant, room = _score_test(linear, extra[:, :1], kind)
    explains = df == 1 or special.chdtrc(df - 1, max(statistic - constant, 0)) > _CURE_LEVEL
    mends = bool(room and special.chdtrc(1, constant) < _CURE_LEVEL and explains)
    pvalue = special.fdtrc(df, linear.df(kind), statistic / df)
    return FormTest(statistic / df, float(pvalue), df, mends)


def _score_test(linear: Linearization, extra: Floats, kind: CovarianceType) -> tuple[float, int]:
    """Return the chi-squared statistic for adding these columns, and how many of them are new."""
    extra = extra * linear.fit.kept[:, None]
    extra = extra @ factorize(extra, linear.weight)[0]
    extra -= linear.basis @ (linear.basis.T @ (linear.weight[:, None] * extra))
    values, vectors = np.linalg.eigh(extra.T @ (linear.weight[:, None] * extra))
    extra = extra @ vectors[:, values > 1e-9]
    scores = linear.psi[:, None] * extra
    if kind.dependence is not None:
        meat = kind.dependence.meat(scores)
    elif kind.name == "nonrobust":
        meat = extra.T @ extra * (linear.psi @ linear.psi) / linear.fit.kept.sum()
    else:
        meat = scores.T @ scores
    total = scores.sum(axis=0)
    return float(total @ solve_gram(meat, total)), extra.shape[1]


def skewness(fit: Tuned) -> float:
    """Return the residuals' octile skewness if it is both large and significant, else 0."""
    residuals = fit.used.residuals(fit.beta)
    # Outliers on one side have no weight, so they do not move the centre that is estimated.
    residuals = residuals[np.abs(residuals) < _GROSS * fit.scale]
    if not len(residuals):
        return 0.0
    low, middle, high = np.quantile(residuals, [0.125, 0.5, 0.875])
    if not high > low:
        return 0.0
    skew = float((high + low - 2 * middle) / (high - low))
    # Under symmetric errors its variance is about 1.15 / n.
    return skew if abs(skew) > max(0.1, 3 * np.sqrt(1.15 / len(residuals))) else 0.0


def nested_test(
    larger: Tuned, free: Indices, smaller: Tuned, kept: Indices, kind: CovarianceType
) -> tuple[float, float, float]:
    """Return F and its degrees of freedom for two fits that share one loss, spread and rows.

    Twice the rise in loss is put on the chi-squared scale by the sandwich, along the direction
    in which the fits differ. A robust sandwich takes its scores from the smaller fit, as a score
    test does, which holds the size better where few rows or clusters decide.
    """
    linear = Linearization(larger, free)
    inner, bread, _, _ = linear.sandwich(kind)
    if kind.name != "nonrobust":
        psi = larger.loss.terms(smaller.sample.residuals(smaller.beta)).psi * larger.kept
        pulls = psi[:, None] * linear.basis @ np.linalg.pinv(bread)
        pulls -= pulls.mean(axis=0)
        inner = kind.dependence.meat(pulls) if kind.dependence else pulls.T @ pulls
    weighted = linear.basis.T * linear.weight
    tangent = smaller.sample.jacobian(smaller.beta, kept) * larger.kept[:, None]
    tangent = weighted @ (tangent @ factorize(tangent, linear.weight)[0])
    df = tangent.shape[0] - tangent.shape[1]
    if df < 1:
        raise ValueError("The restricted model must have fewer free parameters than this one.")
    vectors, overlap, _ = np.linalg.svd(tangent)
    if overlap.min(initial=1.0) < 0.9:
        raise ValueError("The restricted model is not nested in this one.")
    lost = vectors[:, tangent.shape[1] :]
    if linear.blind(kind).marks(lost.T @ linear.from_parameters).any():
        raise ValueError(
            "The models differ in an effect that rests on a single cluster or row, so this "
            "covariance cannot test it."
        )
    gap = larger.sample.fitted(larger.beta) - smaller.sample.fitted(smaller.beta)
    gap = np.where(linear.weight > 0, gap * larger.sample.precision, 0.0)
    effect = lost.T @ (weighted @ gap)
    nominal, robust = lost.T @ np.linalg.pinv(bread) @ lost, lost.T @ inner @ lost
    forecast, wald = (effect @ solve_gram(matrix, effect) for matrix in (nominal, robust))
    losses = [fit.loss.terms(fit.used.residuals(fit.beta)).rho.sum() for fit in (smaller, larger)]
    rise = max(2 * (losses[0] - losses[1]), 0.0)
    if df > linear.df(kind):
        # So few clusters leave the sandwich singular, but its trace holds (Rao and Scott 1984).
        ratios = solve_gram(nominal, robust)
        trace = float(ratios.trace())
        return rise / trace, trace**2 / float((ratios * ratios.T).sum()), linear.df(kind)
    return float(wald * rise / forecast / df) if forecast > 0 else 0.0, df, linear.df(kind)


def under_loss_of(fit: Tuned, other: Tuned) -> Tuned:
    """Give `other`'s mean function the loss, spread and rows of `fit`."""
    sample = replace(other.sample, precision=fit.sample.precision)
    return replace(other, sample=sample, kept=fit.kept, loss=fit.loss, spread=None)
