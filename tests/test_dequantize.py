import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits

import jax_trunc as jt
from jax_trunc.testing import bit_patterns, reference


@np.errstate(all="ignore")
def compute_expected_product(codes, step, dtype):
    compute_dtype = "float64" if dtype == "float64" else "float32"
    codes, step = codes.astype(compute_dtype), step.astype(compute_dtype)
    results = (reference("round", codes * step, to=dtype, saturate=flag) for flag in (True, None))
    return np.where(np.isfinite(codes) & np.isfinite(step), *results)


@pytest.mark.parametrize(
    ("code_dtype", "step_dtype", "dtype"),
    [
        ("int8", "float32", "float32"),
        ("uint4", "bfloat16", "float16"),
        ("float8_e5m2", "float32", "float32"),
        ("float8_e5m2", "float8_e8m0fnu", "bfloat16"),
        ("float8_e4m3fnuz", "float32", "float64"),
        ("float4_e2m1fn", "float8_e8m0fnu", "float32"),
        ("float4_e2m1fn", "float8_e4m3fn", "float8_e5m2"),
    ],
)
def test_every_code_times_any_step_equals_numpy(code_dtype, step_dtype, dtype):
    codes = np.arange(2 ** jax.dtypes.itemsize_bits(code_dtype), dtype="uint8").view(code_dtype)[
        :, None
    ]
    is_byte = np.dtype(step_dtype).itemsize == 1
    step = (
        np.arange(256, dtype="uint8").view(step_dtype)
        if is_byte
        else bit_patterns(step_dtype)[::31]
    )
    with jax.enable_x64(dtype == "float64"):
        values = jt.dequantize(codes, step[None], dtype=dtype)
    assert_same_bits(values, compute_expected_product(codes, step, dtype))


def test_derivatives_are_those_of_the_product():
    def compute_loss(codes, step):
        return jt.dequantize(codes, step, zero_point=1)[:2].sum()

    codes = jnp.array([3.0, -4.0, np.nan])
    code_gradient, step_gradient = jax.grad(compute_loss, (0, 1))(codes, 0.5)
    assert (code_gradient.tolist(), step_gradient) == ([0.5, 0.5, 0], -3)
    assert jax.grad(compute_loss, 1)(jnp.int8([3, -4]), 0.5) == -3


def test_narrow_operands_are_constants():
    def compute_loss(x):
        return jt.dequantize(x.astype("float8_e4m3fn"), x.astype("float8_e5m2")) + x

    assert jax.grad(compute_loss)(2.0) == 1
    with pytest.raises(TypeError, match="no usable derivative"):
        jax.jvp(lambda step: jt.dequantize(1, step, dtype="float8_e5m2"), (1.0,), (1.0,))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "int8"}, TypeError, "dtype must be one of"),
        ({"step": None}, TypeError, "needs a step"),
        ({"step": np.ones(3, "float32")}, ValueError, r"step of shape \(3,\)"),
        ({"zero_point": 200}, ValueError, "zero_point must lie within"),
        ({"codes": np.ones(2, "bool")}, TypeError, "codes cannot have dtype bool"),
        ({"codes": np.array([2**40])}, ValueError, "codes.*jax_enable_x64"),
        ({"codes": np.ones(2, "float8_e5m2"), "zero_point": 0}, ValueError, "omit zero_point"),
    ],
)
def test_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jt.dequantize(**{"codes": np.ones(2, "int8"), "step": 1.0} | options)
