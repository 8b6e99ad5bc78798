"""Bad input raises at trace time, with the cause and the argument to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import LIBRARY_FUNCTIONS

import jax_trunc as jt

X = np.ones((2, 4), "float16")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tmp_bytes": 511}, ValueError, "at least 512 bytes.*increase tmp_bytes"),
        ({"tmp_bytes": 511, "target": "950"}, ValueError, "at least 512 bytes"),
        ({"tmp_bytes": -1}, ValueError, "tmp_bytes must be at least 0"),
        ({"tmp_bytes": 512.0}, TypeError, "tmp_bytes must be a static integer"),
        ({"tmp_bytes": True}, TypeError, "tmp_bytes must be an integer"),
        ({"count": 9}, ValueError, r"count must be in \[0, 8\]"),
        ({"count": np.int64(-1)}, ValueError, r"count must be in \[0, 8\]"),
        ({"count": 10**30}, ValueError, r"count must be in \[0, 8\]"),
        ({"count": 2.0}, TypeError, "count must be an integer, got float"),
        ({"count": True}, TypeError, "count must be an integer, got bool"),
        ({"count": jnp.float32(2)}, TypeError, "count must be an integer, got float32"),
        ({"count": jnp.array([1, 2])}, ValueError, "count must be a scalar.*vmap"),
        ({"dst": np.ones(4, "float32")}, TypeError, "dst has dtype float32 but x has float16"),
        ({"dst": np.ones(3, "float16")}, ValueError, r"dst of shape \(3,\) must broadcast"),
        ({"dst": np.ones((1, 2, 4), "float16")}, ValueError, "must broadcast"),
        ({"dst": 1e6}, ValueError, "float16 cannot represent dst"),
        ({"dst": 1e-30}, ValueError, "float16 cannot represent dst"),
        ({"dst": 2049}, ValueError, "float16 cannot represent dst"),
        ({"target": "h100"}, ValueError, "unknown target 'h100'.*ascend910b"),
        ({"target": "ascend310b"}, ValueError, "trunc is not supported.*ascend910b"),
        ({"target": "Ascend910A"}, ValueError, "trunc is not supported.*ascend910b"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: jt.trunc(x, **options), X)


def test_traced_tmp_bytes_is_rejected():
    with pytest.raises(TypeError, match=r"tmp_bytes must be a static integer.*static_argnames"):
        jax.jit(jt.trunc)(X, tmp_bytes=512)


@pytest.mark.parametrize(
    ("dtype", "dst"),
    [
        ("int8", 300),
        ("int8", 1.5),
        ("uint8", -1),
        ("bool", 2),
        ("int32", float("nan")),
        ("float8_e4m3fn", float("inf")),
        ("float4_e2m1fn", float("nan")),
    ],
)
def test_fill_that_the_dtype_cannot_represent(dtype, dst):
    with pytest.raises(ValueError, match=f"{dtype} cannot represent dst"):
        jt.trunc(np.ones(2, dtype), count=1, dst=dst)


@pytest.mark.parametrize("dtype", ["complex64", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn"])
@pytest.mark.parametrize("options", [{}, {"count": 1}])
def test_unsupported_dtypes_are_named_with_the_accepted_ones(dtype, options):
    for fn in LIBRARY_FUNCTIONS.values():
        with pytest.raises(TypeError, match=f"{dtype}.*bfloat16"):
            fn(np.ones(2, dtype), **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_target_accepts_only_half_and_float(dtype):
    with pytest.raises(TypeError, match=f"float16 and float32, got {dtype}.*target"):
        jt.trunc(np.ones(2, dtype), target="A2")


def test_tie_rules():
    with pytest.raises(ValueError, match="set ties to"):
        jt.round(X, ties="up")
    with pytest.raises(ValueError, match="ties to even only"):
        jt.round(X, ties="away", target="A2")
