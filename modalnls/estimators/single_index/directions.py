"""Candidate directions for a single index, found without fitting any spline.

If g_k varies along a direction, the residuals times z_k correlate with waves along it. Scoring a
direction by those correlations takes one matrix product, so hundreds can be tried.
"""

from collections.abc import Iterator
from itertools import combinations, product
from math import comb
from typing import NamedTuple

import numpy as np

from modalnls._typing import Floats
from modalnls.core.losses import Modal
from modalnls.core.rows import BLOCK_CELLS
from modalnls.estimators.scale import EDGE

# The waves' frequencies are multiples of this, in radians per standard deviation of the index.
_FREQUENCY, _HARMONICS = 1.1, 5
# Under noise a squared correlation is exponential with mean 1; only its excess over these counts.
# Most functions are smooth, so the fast waves must show more.
_NOISE = np.where(np.arange(_HARMONICS) < 2, 2.0, 4.0)
_BEAM, _THOROUGH_BEAM, _FINALISTS = 8, 40, 6
# Each direction in the beam is moved along every axis, by these steps in turn.
_STEPS = 0.6 ** (np.arange(4) + 0.5)
#: Directions that are more correlated than this are the same answer.
SIMILAR = 0.9
# How many sparse directions are scored, times the rows.
_QUICK_WORK, _THOROUGH_WORK = 250_000, 4_000_000


class Candidate(NamedTuple):
    """A direction, its score by function, and whether the functions look fast-changing."""

    direction: Floats
    scores: Floats
    wiggly: bool

    @property
    def score(self) -> float:
        """The total, roughly half a chi-squared statistic."""
        return float(self.scores.sum())


class Scan:
    """Scores directions of the standardized x against residuals that are given in scales."""

    def __init__(self, x: Floats, z: Floats, residuals: Floats) -> None:
        self.x = x - x.mean(axis=0)
        self.covariance = self.x.T @ self.x / len(x)
        varies = np.ptp(z, axis=0) > 0
        centred = z - z.mean(axis=0) * varies * (not varies.all())
        products = Modal(EDGE).at(residuals).psi[:, None] * centred
        products -= products.mean(axis=0)
        products /= np.sqrt((products**2).sum(axis=0)) + 1e-300
        # Correlated z would repeat the same noise. This whitening keeps each nearest to its own.
        values, vectors = np.linalg.eigh(products.T @ products)
        self.products = products @ (vectors / np.sqrt(np.maximum(values, 0.05))) @ vectors.T

    def _normalized(self, directions: Floats) -> Floats:
        variance = np.einsum("ij,ij->i", directions @ self.covariance, directions)
        return directions / np.sqrt(np.maximum(variance, 1e-12))[:, None]

    def power(self, directions: Floats) -> Floats:
        """Return the excess correlation by direction, function and harmonic."""
        power = np.empty((len(directions), self.products.shape[1], _HARMONICS))
        # Single precision is plenty for a score, and several times faster.
        x, products = (_FREQUENCY * self.x.T).astype(np.float32), self.products.astype(np.float32)
        for first in range(0, len(directions), step := BLOCK_CELLS // len(self.x) + 1):
            phase = directions[first : first + step].astype(np.float32) @ x
            for harmonic in range(_HARMONICS):
                angle = phase * (harmonic + 1)
                waves = (np.cos(angle) @ products) ** 2 + (np.sin(angle) @ products) ** 2
                power[first : first + step, :, harmonic] = waves
        return np.fmax(power - _NOISE, 0.0)

    def candidate(self, direction: Floats) -> Candidate:
        """Describe one direction."""
        power = self.power(self._normalized(direction[None]))[0]
        return Candidate(direction, power.sum(axis=1), power[:, 2:].sum() > 0.4 * power.sum())

    def best(self, thorough: bool = False) -> list[Candidate]:
        """Return a few distinct directions, the best first."""
        work, width = (_THOROUGH_WORK, _THOROUGH_BEAM) if thorough else (_QUICK_WORK, _BEAM)
        size = self.x.shape[1]
        beam = self._leaders(
            np.vstack([*_patterns(size, work / len(self.x)), *self._moments()]), width
        )
        moves = np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
        for step in _STEPS:
            beam = np.vstack([self._leaders(direction + step * moves, 1) for direction in beam])
        return [self.candidate(direction) for direction in self._leaders(beam, _FINALISTS)]

    def _leaders(self, directions: Floats, count: int) -> Floats:
        directions = self._normalized(directions)
        scores = self.power(directions).sum(axis=(1, 2))
        leaders: list[Floats] = []
        while len(leaders) < count and scores.max() >= 0:
            leaders.append(directions[scores.argmax()])
            scores[scores.argmax()] = -1
            scores[np.abs(directions @ self.covariance @ leaders[-1]) > SIMILAR] = -1
        return np.array(leaders)

    def _moments(self) -> Iterator[Floats]:
        """Yield the directions of the residuals' trends and bends, which may use every column."""
        values, vectors = np.linalg.eigh(self.covariance)
        whiten = vectors / np.sqrt(np.maximum(values, 1e-10))
        white = self.x @ whiten
        trends = white.T @ self.products
        bends = [(white.T * column) @ white for column in self.products.T]
        for matrix in (trends @ trends.T, sum(bend @ bend for bend in bends)):
            yield (whiten @ np.linalg.eigh(matrix)[1][:, -2:]).T


def _patterns(p: int, budget: float) -> Iterator[Floats]:
    """Yield the sums and differences of one axis, two, and more, while they are few enough."""
    for size in range(1, min(p, 5) + 1):
        if size > 1 and comb(p, size) * 2 ** (size - 1) > max(budget, 1000 * (size == 2)):
            return
        signs = np.array([(1, *rest) for rest in product((1, -1), repeat=size - 1)])
        for columns in combinations(range(p), size):
            pattern = np.zeros((len(signs), p))
            pattern[:, columns] = signs
            yield pattern
