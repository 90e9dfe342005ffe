"""Losses on residuals that have been divided by their relative spread."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from modalnls._typing import Floats


class LossTerms(NamedTuple):
    """A loss row by row: rho, psi = rho', the E-step's weight, and the curvature psi'."""

    rho: Floats
    psi: Floats
    weight: Floats
    curvature: Floats


class Loss(ABC):
    """A smooth loss. Its `weight` gives a quadratic that lies above it, as MEM needs."""

    #: Whether `curvature` differs from `weight` and is steady enough for Newton steps.
    has_newton = False

    @abstractmethod
    def terms(self, residuals: Floats) -> LossTerms:
        """Evaluate the loss and its derivatives."""

    def centred(self, residuals: Floats) -> Floats:
        """Return the residuals about the middle of the errors."""
        return residuals

    def total(self, residuals: Floats) -> float:
        """Return the objective that is reported."""
        return float(self.terms(residuals).rho.sum())

    def influence(self, residuals: Floats) -> LossTerms:
        """Return the terms that the covariance is built from."""
        return self.terms(residuals)

    @property
    def literal_divisor(self) -> float:
        """What rho is divided by in the objective as its paper prints it."""
        return 1.0


@dataclass(frozen=True)
class Squared(Loss):
    """Least squares: rho = r**2 / 2."""

    def terms(self, residuals: Floats) -> LossTerms:
        ones = np.ones(len(residuals))
        return LossTerms(0.5 * residuals * residuals, residuals, ones, ones)


@dataclass(frozen=True)
class Modal(Loss):
    """The Gaussian-kernel modal loss: rho = h**2 (1 - w), with w = exp(-r**2 / (2 h**2))."""

    bandwidth: float
    has_newton = True

    def terms(self, residuals: Floats) -> LossTerms:
        h = self.bandwidth
        # The weight is zero long before 10 h; the cap keeps infinite residuals harmless.
        capped = np.minimum(np.maximum(residuals, -10 * h), 10 * h)
        squares = (capped * (1 / h)) ** 2
        lost = np.expm1(-0.5 * squares)
        weight = 1 + lost
        return LossTerms(lost * (-h * h), capped * weight, weight, (1 - squares) * weight)

    @property
    def literal_divisor(self) -> float:
        return self.bandwidth**3 * float(np.sqrt(2 * np.pi))


@dataclass(frozen=True)
class SmoothAbsolute(Loss):
    """Absolute error, rounded off within `width` of zero. Convex, so it serves as a start."""

    width: float

    def terms(self, residuals: Floats) -> LossTerms:
        size = np.hypot(residuals, self.width)
        weight = self.width / size
        return LossTerms(self.width * (size - self.width), residuals * weight, weight, weight)
