"""`jax_trunc.lowering` in Pallas kernels: interpreted on the CPU, and lowered for accelerators."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from support import (
    CAST_ROUNDINGS,
    assert_all_ops_match,
    assert_same_bits,
    compute_expected_codes,
    export_for_platform,
    make_random_array,
)

import jax_trunc as jt
from jax_trunc import lowering, tiling
from jax_trunc.testing import bit_patterns, reference

KEY = jax.random.PRNGKey(7)


def apply_ops(x):
    return {op: getattr(lowering, op)(x) for op in tiling.OPS} | {
        "round_away": lowering.round(x, ties="away")
    }


def make_kernel(fn, *args):
    """Returns a kernel that stores the pytree `fn(x, *other_refs)`, and the types of its leaves."""

    def kernel(x_ref, *refs):
        results = jax.tree.leaves(fn(x_ref[...], *refs[: len(args) - 1]))
        for out_ref, result in zip(refs[len(args) - 1 :], results, strict=True):
            out_ref[...] = result

    return kernel, jax.tree.flatten(jax.eval_shape(fn, *args))


def interpret(fn, *args):
    kernel, (out_types, treedef) = make_kernel(fn, *args)
    return treedef.unflatten(
        jax.jit(pl.pallas_call(kernel, out_shape=out_types, interpret=True))(*args)
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_operations_equal_the_oracle(dtype):
    x = bit_patterns(dtype).reshape(-1, 128)
    assert_all_ops_match(interpret(apply_ops, x), x)


def test_casts_and_codes_equal_the_oracle():
    x = bit_patterns("float32").reshape(-1, 128)
    step = make_random_array((len(x), 1))
    cases = [(r, to) for r in CAST_ROUNDINGS for to in ("float8_e4m3fn", "int32")]

    def apply_casts(x, step):
        codes = lowering.quantize(x, step[...], dtype="uint32", rounding="round", zero_point=3)
        floored = lowering.quantize(x, 41, dtype="int8", rounding="floor")
        return [lowering.cast(x, to, rounding=r) for r, to in cases], codes, floored

    casts, codes, floored = interpret(apply_casts, x, step)
    for (rounding, to), result in zip(cases, casts, strict=True):
        assert_same_bits(result, reference(rounding, x, to=to))
    assert_same_bits(codes, jt.quantize(x, step, dtype="uint32", rounding="round", zero_point=3))
    assert_same_bits(floored, compute_expected_codes(x, 41, "floor", "int8"))


def test_index_offset_gives_each_block_its_part_of_the_random_bits():
    def kernel(x_ref, key_ref, out_ref):
        options = {"key": (key_ref[0], key_ref[1]), "index_offset": pl.program_id(0) * x_ref.size}
        out_ref[...] = lowering.cast(x_ref[...], "int8", rounding="stochastic", **options)

    x, block = jnp.full((32, 128), 0.5), pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, "int8"),
        grid=4,
        in_specs=[block, pl.BlockSpec()],
        out_specs=block,
        interpret=True,
    )
    expected = jt.cast(x, "int8", rounding="stochastic", key=KEY)
    assert_same_bits(call(x, KEY), expected)
    assert_same_bits(
        lowering.cast(x[8:], "int8", rounding="stochastic", key=KEY, index_offset=1024),
        expected[8:],
    )


@pytest.mark.parametrize(
    "fn",
    [
        functools.partial(jt.cast, dtype="int32", rounding="trunc"),
        functools.partial(jt.trunc, target="310P"),
    ],
)
def test_portable_conversion_does_not_rely_on_saturation(monkeypatch, fn):
    convert = jax.lax.convert_element_type_p.bind

    def convert_without_saturation(x, *, new_dtype, **params):
        result = convert(x, new_dtype=new_dtype, **params)
        if jax.typeof(x).dtype == "float32" and new_dtype == "int32":
            return jnp.where((x >= -(2.0**31)) & (x < 2.0**31), result, 12345)
        return result

    x = np.float32([np.nan, np.inf, -3e9, 2.0**31, 1.5, 0, 0])
    expected = fn(x)
    monkeypatch.setattr(jax.lax.convert_element_type_p, "bind", convert_without_saturation)
    assert_same_bits(export_for_platform("tpu", fn)(x), expected)


def lower_for_tpu(kernel, out_types, *args):
    device = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("chip",), abstract_device=device)
    ):
        traced = jax.jit(pl.pallas_call(kernel, out_shape=out_types)).trace(*args)
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def lower_for_mosaic_gpu(kernel, out_types, *args):
    if jax.__version_info__ < (0, 12, 2):
        pytest.skip("needs the newest JAX")
    traced = jax.jit(mosaic_gpu.kernel(kernel, out_type=out_types)).trace(*args)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def get_options(rounding, key):
    is_stochastic = rounding == "stochastic"
    return {"rounding": rounding} | (
        {"key": (key[0], key[1]), "index_offset": key[0]} if is_stochastic else {}
    )


def apply_casts(x, step, key):
    dtypes = [
        "bfloat16",
        "float16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float4_e2m1fn",
        "int8",
        "int32",
    ]
    cases = [
        *zip(dtypes, ["odd", "ceil", "trunc", "round", "round_away", "floor", "floor"], strict=True)
    ]
    cases += [("bfloat16", "stochastic"), ("float8_e4m3fn", "stochastic")]
    return [lowering.cast(x, to, **get_options(rounding, key)) for to, rounding in cases]


def apply_quantization(x, step, key):
    return [
        lowering.quantize(x, 0.3, dtype="uint8", zero_point=3, **get_options("stochastic", key)),
        lowering.quantize(x, step[...], dtype="float8_e4m3fn", rounding="round"),
    ]


@pytest.mark.parametrize("lower", [lower_for_tpu, lower_for_mosaic_gpu])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fn", [lambda x, step, key: apply_ops(x), apply_casts, apply_quantization])
def test_every_function_lowers_for_each_backend(lower, dtype, fn):
    args = [
        jax.ShapeDtypeStruct(*each)
        for each in (((128, 128), dtype), ((128, 128), "float32"), ((2,), "uint32"))
    ]
    kernel, (out_types, _) = make_kernel(fn, *args)
    lower(kernel, out_types, *args)


def test_no_function_uses_an_unsigned_minimum_or_maximum():
    def call(x, zero_point):
        options = {"rounding": "odd", "zero_point": zero_point}
        codes = [lowering.quantize(x, 3, dtype=d, bounds=(1, 99), **options) for d in ("u4", "i1")]
        return apply_ops(x), codes, lowering.cast(x, "float8_e5m2", rounding="ceil")

    text = jax.jit(call).lower(np.ones(8, "float32"), np.uint32(1)).as_text()
    dtypes = set(re.findall(r"stablehlo\.(?:m..imum|clamp) .*?(u?[if]\d+)>", text))
    assert "i32" in dtypes
    assert not [dtype for dtype in dtypes if dtype.startswith("u")]
