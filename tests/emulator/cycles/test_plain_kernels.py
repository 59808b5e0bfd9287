"""The yardsticks do all the work that they are timed for: on the simulator they give the right numbers."""

import math

import numpy as np
import pytest

from tbe_ops.emulator.aicore import simulate
from tbe_ops.emulator.cycles import plain_matmul, plain_vector
from tbe_ops.emulator.cycles.plain_matmul import Product, Tiling
from tbe_ops.emulator.emulation import emulate

rng = np.random.default_rng(0)


def in_panels(matrix, tile):
    rows, depth = matrix.shape
    padded = np.pad(matrix, ((0, -rows % tile), (0, -depth % 16)))
    return padded.reshape(-1, tile, padded.shape[1] // 16, 16).transpose(0, 2, 1, 3).ravel()


@pytest.mark.parametrize(
    ("soc", "row_major", "resident", "k_parts", "staged"),
    [
        ("910B2", True, False, 1, True),
        ("910B2", False, True, 3, False),
        ("310P3", False, True, 1, True),
        ("910A", False, False, 1, False),
    ],
)
def test_matmul(soc, row_major, resident, k_parts, staged):
    m, k, n = 96, 330 if k_parts == 1 else 336, 112
    x, w = (rng.standard_normal((rows, k)).astype("float16") for rows in (m, n))
    tiling = Tiling(m=32, n=48, l1_k=128, l0_k=64, splits=2, resident=resident, k_parts=k_parts, staged=staged)
    with emulate(soc):
        program = plain_matmul.build(Product(m, k, n, row_major, row_major, "float32"), tiling)
    inputs = [x, w] if row_major else [in_panels(x, tiling.m), in_panels(w, tiling.n)]
    (y,) = simulate(program, inputs, [np.empty((m // 32, n // 16, 32, 16), "float32")])
    np.testing.assert_allclose(y.transpose(0, 2, 1, 3).reshape(m, n), x.astype(float) @ w.T.astype(float), atol=1e-3)


def test_add():
    a, b = rng.standard_normal((2, 128 * 50)).astype("float16")
    with emulate("910B2"):
        program = plain_vector.build_add(a.size)
    np.testing.assert_array_equal(simulate(program, [a, b], [np.empty_like(a)])[0], a + b)


@pytest.mark.parametrize("soc", ["910B2", "910A"])
def test_gelu(soc):
    x = rng.standard_normal(128 * 101).astype("float16")
    with emulate(soc):
        program = plain_vector.build_activation(x.size, "gelu", ("x",), cores=2, piece=2048)
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(simulate(program, [x], [np.empty_like(x)])[0], expected, rtol=1e-3, atol=1e-6)
