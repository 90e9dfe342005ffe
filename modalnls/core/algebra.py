"""Linear algebra that does not depend on the columns' units, with little overhead."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy.linalg import blas, lapack

from modalnls._typing import Floats, Indices, Mask

_SMALL_SYSTEM = 30
_BLOCK_ROWS = 4096
#: Directions weaker than this, among unit-length columns, are not identified (as in R's lm).
RANK_TOLERANCE = 1e-7
# With every eigenvalue above this, a Gram matrix loses at most four digits, and QR is spared.
_WELL_CONDITIONED = 1e-4


def median(values: Floats) -> float:
    """The upper median, at a fraction of numpy's overhead."""
    return order_statistic(values, len(values) // 2)


def order_statistic(values: Floats, rank: int) -> float:
    """Return the value with this many below it."""
    values = values.copy()
    values.partition(rank)
    return float(values[rank])


def finite(values: Floats) -> Floats:
    """Do as `np.nan_to_num` does, at a tenth of its cost where there is nothing to do."""
    return values if math.isfinite(np.vdot(values, values)) else np.nan_to_num(values)


def marked(positions: Indices | list[int], size: int) -> Mask:
    """Return the mask of these positions."""
    mask = np.zeros(size, dtype=bool)
    mask[positions] = True
    return mask


@cache
def _padding(size: int, ridge: float) -> Floats:
    return 1 + ridge * np.eye(size)


def solve_definite(matrix: Floats, right: Floats, ridge: float = 1e-14) -> Floats | None:
    """Solve a positive semi-definite system, or return None if the matrix is indefinite.

    The ridge is relative to the diagonal, so the result does not depend on the parameters' units.
    """
    if not len(matrix):
        return right.copy()
    small = len(matrix) <= _SMALL_SYSTEM and right.size <= _SMALL_SYSTEM**2
    if small:
        _, solution, failed = lapack.dposv(matrix * _padding(len(matrix), ridge), right)
        if not failed:
            return solution
    diagonal = matrix.diagonal()
    padded = matrix.copy()
    padded.reshape(-1)[:: len(matrix) + 1] = diagonal * (1 + ridge) + 1e-100 * (diagonal == 0)
    if small:
        _, solution, failed = lapack.dposv(padded, right)
        return None if failed else solution
    # To factor this, scipy's BLAS would wake its own threads, and they would fight with numpy's.
    sizes = np.sqrt(np.abs(padded.diagonal()))
    padded /= sizes * sizes[:, None]
    try:
        lower = np.linalg.cholesky(padded)
        if right.ndim == 1:
            return blas.dtrsv(lower.T, blas.dtrsv(lower.T, right / sizes, trans=1)) / sizes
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


def crossed(left: Floats, weights: Floats, right: Floats) -> Floats:
    """Return `left @ diag(weights) @ right.T`, summed in blocks that stay in the cache."""
    return np.asarray(
        sum((left[:, span] * weights[span]).dot(right[:, span].T) for span in _spans(len(weights)))
    )


def _spans(rows: int) -> Iterator[slice]:
    return (slice(first, first + _BLOCK_ROWS) for first in range(0, rows, _BLOCK_ROWS))


def invert(gram: Floats) -> Floats:
    """Invert a positive semi-definite matrix; directions without information come out huge."""
    return solve_gram(gram, np.eye(len(gram)))


def inverse_root(gram: Floats) -> Floats:
    """Return R with R R' = `invert(gram)`. Its products stay accurate if the matrix is singular."""
    sizes = np.sqrt(gram.diagonal() + 1e-100 * (gram.diagonal() == 0))
    values, vectors = np.linalg.eigh(finite(gram / sizes / sizes[:, None]))
    return np.asarray(vectors / np.sqrt(np.maximum(values, 1e-14)) / sizes[:, None])


def factorize(
    matrix: Floats, weights: Floats | None = None, ridge: Floats | None = None
) -> tuple[Floats, Floats, Mask]:
    """Return T such that `matrix @ T` has orthonormal weighted columns, and its inverse.

    The third result marks the columns that take part in a linear dependence. The rows of
    `ridge` count as further rows of the matrix.
    """
    ridge = np.zeros((0, matrix.shape[1])) if ridge is None else ridge

    def blocks() -> Iterator[Floats]:
        for span in _spans(len(matrix)):
            yield matrix[span] if weights is None else matrix[span] * np.sqrt(weights[span, None])

    gram = sum((block.T @ block for block in blocks()), ridge.T @ ridge)
    sizes = np.sqrt(gram.diagonal())
    sizes[~(sizes > 1e-150)] = 1.0
    squares, vectors = np.linalg.eigh(finite(gram / sizes / sizes[:, None]))
    if squares.min(initial=1.0) > _WELL_CONDITIONED:
        values, vectors = np.sqrt(squares), vectors.T
    else:
        for block in blocks():
            ridge = np.asarray(np.linalg.qr(np.vstack([ridge, block]), mode="r"))
        _, values, vectors = np.linalg.svd(ridge / sizes)
    rank = int((values > RANK_TOLERANCE).sum())
    collinear = np.sqrt((vectors[rank:] ** 2).sum(axis=0)) > 1e-4
    kept, values = vectors[:rank], values[:rank]
    return kept.T / values / sizes[:, None], values[:, None] * kept * sizes, collinear


def collinear_columns(matrix: Floats) -> Mask:
    """Mark the columns that take part in a linear dependence; quick when there is clearly none."""
    gram = matrix.T @ matrix
    if (gram.diagonal() > 0).all() and is_definite(gram - 1e-9 * np.diag(gram.diagonal())):
        return np.zeros(len(gram), dtype=bool)
    return factorize(matrix)[2]
