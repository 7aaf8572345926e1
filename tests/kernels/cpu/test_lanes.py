import numpy as np
import pytest

from torchlinear.compiler import jit
from torchlinear.kernels.cpu.exponential import exp, log
from torchlinear.kernels.cpu.lanes import (
    blank,
    fill,
    flag_bits,
    lane_count,
    largest,
    load_some,
    lowest_bit,
    store_some,
    total,
)


@jit
def exponentiate(values, out, tile):
    """Write e^values; return the sum and the place of the maximum in the last vector."""
    zero = blank(values, tile)
    lanes = zero
    for start in range(0, len(values), lane_count(zero)):
        lanes = exp(load_some(fill(zero, -np.inf), values, (start,), len(values) - start))
        store_some(out, (start,), lanes, len(values) - start)
    return total(lanes), lowest_bit(flag_bits(lanes == largest(lanes)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_is_right_to_two_units_in_the_last_place(dtype):
    limits = np.finfo(dtype)
    values = np.linspace(np.log(limits.tiny) + 1.01, 0, 100_001).astype(dtype)
    out = np.empty_like(values)
    exponentiate(values, out, (0, 0, 0))
    np.testing.assert_allclose(out, np.exp(values.astype(np.longdouble)), rtol=2 * limits.eps)
    special = np.array([0, -np.inf, np.nan, limits.min, np.log(limits.tiny)], dtype)
    exponentiate(special, out, (0, 0, 0))
    np.testing.assert_array_equal(out[:5], [1, 0, np.nan, 0, 0])


@jit
def take_logs(values, out):
    zero = blank(values, (0,))
    for start in range(0, len(values), lane_count(zero)):
        store_some(out, (start,), log(load_some(zero, values, (start,), len(values) - start)), len(values) - start)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_is_right_to_three_units_in_the_last_place(dtype):
    limits = np.finfo(dtype)
    values = np.r_[np.geomspace(float(limits.tiny), 1e30, 50_000), np.linspace(0.5, 2, 50_001), np.nan].astype(dtype)
    out = np.empty_like(values)
    take_logs(values, out)
    np.testing.assert_allclose(out, np.log(values.astype(np.longdouble)), rtol=3 * limits.eps)


@pytest.mark.parametrize("count", [1, 16, 17, 47, 48])
def test_a_partial_vector_touches_only_its_own_elements(count):
    values, out = np.full(60, np.nan, np.float32), np.full(60, 7, np.float32)
    values[:count] = np.arange(1 - count, 1)
    summed, place = exponentiate(values[:count], out, (0, 0, 0))
    assert (out[count:] == 7).all() and place == count - 1
    assert summed == pytest.approx(np.exp(values[:count]).sum())
