import numba
import numpy as np
import pytest

from lumen_id._compiled import (
    accumulate,
    add_moments,
    chain_rule,
    combine,
    multiply,
    multiply_lower,
    transpose,
)


@numba.njit
def products(a, b, lower, terms, results):
    multiply(results[0], a, b, terms[::2].copy())
    multiply_lower(results[1], lower, results[0], np.arange(len(lower)))
    accumulate(results[2], -1.0, a, b, terms)
    combine(results[3, 0], 2.0, results[3, 0], -3.0, b[0])


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_products_of_any_shape_equal_numpys(kind):
    random = np.random.default_rng(0)
    for height, depth, width in random.integers(1, 45, (200, 3)):
        shapes = (height, depth), (depth, width), (height, height), (4, height, width)
        a, b, square, results = (random.normal(size=shape).astype(kind) for shape in shapes)
        some, expected = a[:, ::2] @ b[::2], results.copy()
        expected[:3] = some, np.tril(square) @ some, results[2] - a @ b
        expected[3, 0] = 2 * results[3, 0] - 3 * b[0]
        products(a, b, np.tril(square), np.arange(depth), results)
        np.testing.assert_allclose(results, expected, atol=1e-3 if kind is np.float32 else 1e-11)


def test_transposes_and_moments():
    random = np.random.default_rng(0)
    source, target = random.normal(size=(8, 12)), np.zeros((12, 8))
    transpose(target, source)
    assert (target == source.T).all()
    matrix, weights, sums = (
        random.normal(size=(5, 32)).astype(np.float32),
        random.normal(size=5),
        np.ones((2, 23)),
    )
    numba.njit(lambda s, w, m: add_moments(s[0], s[1], w, m))(sums, weights, matrix)
    np.testing.assert_allclose(
        sums - 1, np.array([weights @ matrix, (matrix**2).sum(axis=0)])[:, :23], rtol=1e-6
    )


@numba.njit
def layer_jacobian(target, shape, source, slopes):
    rows, columns, units = shape
    starts = 0, rows * columns, rows * (columns + units)
    chain_rule(target, 1, shape, source, starts, (columns, rows, columns), slopes, 1)


def test_the_chain_rule_fills_its_rows_and_nothing_else():
    random = np.random.default_rng(0)
    for rows, columns, units in random.integers(0, 20, (200, 3)).tolist():
        blocks = [random.normal(size=shape) for shape in ((rows, columns), (units, rows), (units, columns))]
        target, slopes = np.full(rows * columns + 2, 7.0), random.normal(size=units + 1)
        layer_jacobian(target, (rows, columns, units), np.concatenate(blocks, axis=None), slopes)
        expected = blocks[0] + blocks[1].T * slopes[1:] @ blocks[2]
        np.testing.assert_allclose(target, np.r_[7.0, expected.ravel(), 7.0], atol=1e-12)
