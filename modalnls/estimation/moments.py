"""What each term could add to a fit, from one pass over the rows and no p-by-p matrix."""

from dataclasses import dataclass

import numpy as np

from modalnls._typing import Floats, Indices
from modalnls.estimation.algebra import solve_gram
from modalnls.estimation.methods import Tuned
from modalnls.estimation.terms import Terms


@dataclass(frozen=True)
class Moments:
    """The weighted Jacobian's columns, less what the parameters at `given` explain of them.

    Attributes
    ----------
    score : ndarray, shape (size,)
        The loss's score; zero where a bound blocks it.
    explained : ndarray, shape (len(given), size)
        Each column's regression on the given ones.
    left : ndarray, shape (size,)
        Each column's remaining sum of squares; 0 where nothing remains.
    blocks : dict
        The same as a matrix, for each term with several parameters.
    steepness : float
        mean psi' / mean w, which turns the weighted Gram matrix into the loss's curvature.
    """

    terms: Terms
    given: Indices
    score: Floats
    explained: Floats
    left: Floats
    blocks: dict[int, Floats]
    steepness: float

    @classmethod
    def at(cls, fit: Tuned, terms: Terms, given: Indices, beta: Floats) -> "Moments":
        """Sum over the fit's rows, under its loss."""
        sample = fit.used
        _, psi, weight, curvature = fit.loss.terms(sample.residuals(beta))
        score, own = np.zeros((2, terms.size))
        cross = np.zeros((len(given), terms.size))
        groups = sorted(set(np.flatnonzero(terms.widths > 1).tolist()) - set(terms.owner[given]))
        blocks = {term: np.zeros((terms.widths[term],) * 2) for term in groups}
        for span, jacobian in sample.jacobians(beta, np.arange(terms.size)):
            weighted = weight[span, None] * jacobian
            score += psi[span] @ jacobian
            own += np.einsum("ij,ij->j", weighted, jacobian)
            cross += weighted[:, given].T @ jacobian
            for term, block in blocks.items():
                block += weighted[:, terms.columns[term]].T @ jacobian[:, terms.columns[term]]
        if sample.bounds is not None:
            lower, upper = sample.bounds
            score[((beta <= lower) & (score < 0)) | ((beta >= upper) & (score > 0))] = 0.0
        explained = solve_gram(cross[:, given], cross)
        left = own - np.einsum("ij,ij->j", cross, explained)
        left[~(left > 1e-12 * own)] = left[given] = 0.0
        for term, block in blocks.items():
            block -= cross[:, terms.columns[term]].T @ explained[:, terms.columns[term]]
        steepness = max(curvature.sum() / (weight.sum() or 1.0), 0.05)
        return cls(terms, given, score, explained, left, blocks, steepness)

    def solve(self, score: Floats) -> Floats:
        """Apply the inverse of each term's own remaining Gram matrix."""
        step = np.divide(score, self.left, out=np.zeros(len(score)), where=self.left > 0)
        for term, block in self.blocks.items():
            columns = self.terms.columns[term]
            if self.left[columns].any():
                step[columns] = solve_gram(block, score[columns])
        return step

    def forecast(self) -> tuple[Floats, Floats]:
        """Forecast, for adding each term, twice the fall in loss and the given parameters' move."""
        score = self.score - self.score[self.given] @ self.explained
        step = self.solve(score) / self.steepness
        moves = np.zeros((len(self.terms) + 1, len(self.given)))
        np.add.at(moves, self.terms.owner, -(self.explained * step).T)
        return self.terms.totals(score * step), moves[:-1].T
