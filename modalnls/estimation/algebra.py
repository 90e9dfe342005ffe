"""Small numerical helpers for the inner loops, where numpy's overhead would dominate."""

import numpy as np
from scipy.linalg import lapack

from modalnls._typing import Floats

_SMALL_SYSTEM = 30


def median(values: Floats) -> float:
    """The upper median, at a fraction of numpy's overhead."""
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])


def solve_definite(matrix: Floats, right: Floats, ridge: float = 1e-14) -> Floats | None:
    """Solve a positive semi-definite system, or return None if the matrix is indefinite.

    The ridge is relative to the diagonal, so the result does not depend on the parameters' units.
    """
    if not len(matrix):
        return right.copy()
    diagonal = matrix.diagonal()
    padded = matrix.copy()
    padded.reshape(-1)[:: len(matrix) + 1] = diagonal * (1 + ridge) + 1e-100 * (diagonal == 0)
    if len(matrix) <= _SMALL_SYSTEM and right.size <= _SMALL_SYSTEM**2:
        _, solution, failed = lapack.dposv(padded, right)
        return None if failed else solution
    # scipy's BLAS would wake its own threads for this, and they would fight with numpy's.
    sizes = np.sqrt(np.abs(padded.diagonal()))
    padded /= sizes * sizes[:, None]
    try:
        np.linalg.cholesky(padded)
        return (np.linalg.solve(padded, (right.T / sizes).T).T / sizes).T
    except np.linalg.LinAlgError:
        return None


def is_definite(matrix: Floats) -> bool:
    """Say whether a symmetric matrix is positive semi-definite."""
    if 0 < len(matrix) <= _SMALL_SYSTEM and not lapack.dpotrf(matrix)[1]:
        return True
    return solve_definite(matrix, np.zeros(len(matrix))) is not None


def solve_gram(gram: Floats, right: Floats) -> Floats:
    """Solve with a matrix that is positive semi-definite but for rounding."""
    for ridge in (1e-14, 1e-11, 1e-8):
        solution = solve_definite(gram, right, ridge)
        if solution is not None:
            return solution
    return np.zeros_like(right)


def invert(gram: Floats) -> Floats:
    """Invert a positive semi-definite matrix; directions without information come out huge."""
    return solve_gram(gram, np.eye(len(gram)))
