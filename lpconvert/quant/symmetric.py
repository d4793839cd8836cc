"""Large symmetric matrices in float32, a block at a time.

numpy factors in float64 whatever it is given, and makes each product a new matrix. Both take
several times as long as the matrix products below.
"""

import numpy as np

_BLOCK = 128


def add_lower_products(products: np.ndarray, rows: np.ndarray) -> None:
    """Add rows.T @ rows to [groups, K, K], but only on and below its diagonal blocks."""
    for start in range(0, rows.shape[2], _BLOCK):
        end = start + _BLOCK
        products[:, start:end, :end] += rows[:, :, start:end].swapaxes(1, 2) @ rows[:, :, :end]


def mirror_lower(products: np.ndarray) -> None:
    """Fill in what `add_lower_products` leaves out."""
    for start in range(_BLOCK, products.shape[2], _BLOCK):
        end = start + _BLOCK
        products[:, :start, start:end] = products[:, start:end, :start].swapaxes(1, 2)


def cholesky_in_place(matrices: np.ndarray) -> None:
    """Replace each of [groups, K, K] by its lower factor. LinAlgError if it has none."""
    for start in range(0, matrices.shape[2], _BLOCK):
        end = start + _BLOCK
        column, done = matrices[:, start:, start:end], matrices[:, start:, :start]
        column -= done @ done[:, :_BLOCK].swapaxes(1, 2)
        corner = np.linalg.cholesky(column[:, :_BLOCK].astype(np.float64))
        column[:, :_BLOCK] = corner
        if end < matrices.shape[2]:
            inverse = np.linalg.inv(corner).swapaxes(1, 2).astype(matrices.dtype)
            column[:, _BLOCK:] = column[:, _BLOCK:] @ inverse
            matrices[:, start:end, end:] = 0
