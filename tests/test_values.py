"""Results without a target."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    LIBRARY_FUNCTIONS,
    apply_all_ops,
    assert_all_ops_match,
    assert_same_bits,
    make_random_array,
)

import jax_trunc as jt
from jax_trunc.lowering.backends import PORTABLE
from jax_trunc.lowering.conversions import upcast_to_float32
from jax_trunc.lowering.formats.dtypes import FLOAT_DTYPES
from jax_trunc.testing import bit_patterns, reference

NARROW = [dtype for dtype in FLOAT_DTYPES if dtype.itemsize <= 2]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_every_bit_pattern_equals_the_oracle(dtype):
    x = bit_patterns(dtype)
    with jax.enable_x64(dtype == np.float64):
        assert_all_ops_match(jax.jit(apply_all_ops)(x), x)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_x64_mode_changes_nothing(dtype, x64):
    x = bit_patterns(dtype)
    call = jax.jit(lambda x, n: apply_all_ops(x, count=n, tmp_bytes=1024))
    assert_all_ops_match(call(x, len(x) - 3), x, count=len(x) - 3)


@pytest.mark.parametrize("dtype", [*NARROW, np.dtype("float32")], ids=str)
def test_fused_product_is_rounded_to_its_own_dtype_first(dtype):
    x = bit_patterns(dtype)
    factor = np.full_like(x, 1.7)
    product = np.asarray(jax.jit(jnp.multiply)(x, factor))
    assert_all_ops_match(jax.jit(lambda a, b: apply_all_ops(a * b))(x, factor), product)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2"])
def test_fused_narrowing_is_not_skipped(dtype):
    x = make_random_array(4096) * 50
    assert_all_ops_match(jax.jit(lambda x: apply_all_ops(x.astype(dtype)))(x), x.astype(dtype))


@pytest.mark.parametrize(
    ("op", "dtype", "value", "expected"),
    [
        ("trunc", "float32", -0.5, -0.0),
        ("trunc", "float8_e4m3fnuz", -0.5, 0.0),
        ("trunc", "float16", -np.inf, -np.inf),
        ("floor", "float32", -1e-40, -1.0),
        ("floor", "float8_e5m2fnuz", np.nan, np.nan),
        ("ceil", "bfloat16", 1e-39, 1.0),
        ("ceil", "float32", -0.5, -0.0),
        ("ceil", "float8_e3m4", 15.5, np.inf),
        ("sign", "bfloat16", 1e-39, 1.0),
        ("sign", "float32", -0.0, -0.0),
        ("sign", "float32", -np.inf, -1.0),
        ("sign", "float32", np.nan, np.nan),
        ("frac", "float32", -3.0, -0.0),
        ("frac", "float32", np.inf, 0.0),
        ("frac", "float32", 1e-40, 1e-40),
        ("frac", "float8_e4m3fn", -2.75, -0.75),
        ("round", "float32", 0.49999997, 0.0),
        ("round", "float32", 2.5, 2.0),
        ("round", "float32", 8388609, 8388609),
        ("round_away", "float32", 0.49999997, 0.0),
        ("round_away", "float32", 2.5, 3.0),
        ("round_away", "float32", 8388609, 8388609),
    ],
)
def test_special_values(op, dtype, value, expected):
    x, expected = np.array(value, dtype), np.array(expected, dtype)
    assert_same_bits(LIBRARY_FUNCTIONS[op](x), expected)
    assert_same_bits(reference(op, x), expected)


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint4", "int8", "uint8", "int32", "uint32"])
def test_integers_keep_their_dtype_and_return_the_mathematical_result(dtype):
    x = np.arange(-150, 150).astype(dtype)
    results = jax.jit(functools.partial(apply_all_ops, count=290, tmp_bytes=1024))(x)
    assert_all_ops_match(results, x, count=290)
    assert [int(each) for each in results["sign"][150:153]] == [0, 1, 1]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3, 4)])
def test_scalars_and_empty_arrays_keep_their_shape(shape):
    x = make_random_array(shape, "float16")
    call = jax.jit(
        lambda x, n: (apply_all_ops(x), apply_all_ops(x, count=n, dst=0, tmp_bytes=1024))
    )
    plain, counted = call(x, 1)
    assert_all_ops_match(plain, x)
    assert_all_ops_match(counted, x, count=1, dst=0)


def test_weak_types_are_kept():
    assert jax.typeof(jt.trunc(2.7)).weak_type
    assert jax.typeof(jt.trunc(2.7, count=0, dst=1.0)).weak_type
    assert not jax.typeof(jt.trunc(np.float32(2.7))).weak_type
    chex.assert_type(jt.trunc(2.7) * jnp.ones(2, "float16"), jnp.float16)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_widening_is_exact(dtype):
    x = bit_patterns(dtype)
    with np.errstate(invalid="ignore"):
        assert_same_bits(
            jax.jit(upcast_to_float32, static_argnums=0)(PORTABLE, x), x.astype("float32")
        )
