"""The scale rules, their defaults, and the dtype of the scales."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import export
from support import assert_same_bits, export_for_platform, find_collectives, shard_array

import jax_trunc as jt
from jax_trunc.selfcheck.block_sweep import compare_blocks, generate_block_inputs
from jax_trunc.testing.block_oracle import MX_CODE_DTYPES, compute_expected_blocks

EVERY_MAGNITUDE = generate_block_inputs(np.dtype("float32"))
REAL_WEIGHTS = Path(__file__).parent / "data/minilm_weights.bin"
ROW_COUNT = 192  # of each distribution


@functools.cache
def generate_weights():
    """Returns normal, heavy-tailed and real rows, then one-signed, sparse and exact ones."""
    rng, shape = np.random.default_rng(0), (ROW_COUNT, 128)
    dense = [
        rng.normal(size=shape),
        rng.standard_t(3, shape),
        np.fromfile(REAL_WEIGHTS, "bfloat16").astype(float).reshape(shape),
    ]
    others = [abs(dense[0]), dense[1] * (rng.random(shape) < 0.1), rng.integers(-6, 7, shape) / 4]
    return np.float32(np.concatenate(dense + others))


def sum_squared_errors(values, x, block_length):
    return np.square(np.float64(values) - x).reshape(-1, block_length).sum(1)


def sweep_scales(blocks, format):
    """Returns each block's least error over a dense grid. It shares no code with the library."""
    amax = abs(blocks).max(1, keepdims=True)

    def measure(step, low, high):
        return np.square(np.clip(np.rint(blocks / step), low, high) * step - blocks).sum(1)

    if format == "int4":
        steps = [
            sign * amax / code for code in np.geomspace(5, 20, 150, dtype="f4") for sign in (1, -1)
        ]
        return np.min([measure(step, -8, 7) for step in steps], 0)
    width = np.ptp(blocks, axis=1, keepdims=True)
    steps = [width / count for count in np.geomspace(12, 30, 50, dtype="f4")]
    return np.min([measure(step, -zero, 15 - zero) for step in steps for zero in range(16)], 0)


def try_every_scale(blocks, format, tensor_scale):
    if format == "nvfp4":
        steps, dtype = (
            np.float32(np.arange(1, 127, dtype="u1").view("float8_e4m3fn")) * tensor_scale,
            "float4_e2m1fn",
        )
    else:
        steps, dtype = np.float32(2.0 ** np.arange(-16, 8)), MX_CODE_DTYPES[format]
    limit = float(jax.numpy.finfo(dtype).max)
    values = (
        np.float32(np.clip(blocks / step, -limit, limit).astype(dtype)) * step for step in steps
    )
    return np.min([np.square(each - blocks).sum(1) for each in values], 0)


@pytest.mark.parametrize(
    ("format", "length", "tolerance"),
    [("int4", 32, 0.02), ("int4", 128, 0.02), ("uint4", 32, 0.04), ("uint4", 128, 0.04),
     ("nvfp4", 16, 0.001), ("mxfp4", 32, 0.001), ("mxfp8_e4m3", 32, 0.001)],
)  # fmt: skip
def test_search_is_near_a_dense_sweep_and_never_worse_than_the_default(format, length, tolerance):
    x = generate_weights()
    quantized = jax.jit(
        lambda x: jt.quantize_blocks(x, format, block_shape=length, scale_rule="mse")
    )(x)
    oracle = functools.partial(compute_expected_blocks, x, format, (length,), scale_rule="mse")
    expected = oracle(searched_scales=np.asarray(quantized.scales))
    assert_same_bits(quantized.data, expected.data)
    errors = sum_squared_errors(expected.values, x, length)
    assert (errors <= sum_squared_errors(oracle().values, x, length) * (1 + 2.0**-10)).all()
    for rows, row_errors in zip(np.split(x, 6)[:3], np.split(errors, 6), strict=False):
        blocks = rows.reshape(-1, length)
        best = (
            sweep_scales(blocks, format)
            if "int" in format
            else try_every_scale(blocks, format, expected.tensor_scale)
        )
        assert row_errors.sum() <= best.sum() * (1 + tolerance)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {"scale_dtype": "float16"}),
        ("int8", {"scale_rule": "signed_max", "scale_dtype": "bfloat16", "rounding": "trunc"}),
        ("uint8", {"scale_dtype": "float16", "scale_rule": "mse"}),
        ("int8", {"scale_rule": "mse"}),
        ("mxint8", {"scale_rule": "mse"}),
        ("nvfp4", {"scale_rule": "mse", "tensor_scale": 2.0 ** np.resize([-40, 0, 9], 4096)}),
    ],
)
def test_blocks_of_every_magnitude_equal_the_oracle(format, options):
    report = compare_blocks(EVERY_MAGNITUDE, format, (32,), **options)
    assert report, str(report)


def test_signed_max_takes_the_negative_peak_in_a_tie_and_uses_every_code():
    x = np.float32([[8, -4, 1], [-8, 8, 1], [0, 0, 0]])
    quantized = jt.quantize_blocks(x, "int4", block_shape=3)
    assert quantized.scales.tolist() == [[-1], [1], [2.0**-126]]
    assert quantized.data.tolist() == [[0x48, 0x0F], [0x78, 0x01], [0, 0]]


@pytest.mark.parametrize(("format", "rounding"), [("int4", "floor"), ("int4", "ceil")])
def test_default_keeps_the_direction_of_the_rounding(format, rounding):
    x = generate_weights()[:8]
    errors = jt.fake_quantize_blocks(x, format, block_shape=32, rounding=rounding) - x
    assert (np.asarray(errors) * (1 if rounding == "ceil" else -1) >= -1e-6).all()


def test_default_mxfp8_does_not_clip():
    assert jt.fake_quantize_blocks(np.full(32, 0.99, "float32"), "mxfp8")[0] == 1


@pytest.mark.parametrize(
    "format", [*MX_CODE_DTYPES, "int4", "int8", "float8_e4m3fn", "float8_e5m2"]
)
def test_quantising_a_default_result_again_changes_no_value(format):
    """Other tests tie the library to the oracle."""
    values = compute_expected_blocks(EVERY_MAGNITUDE, format, (32,)).values
    np.testing.assert_array_equal(compute_expected_blocks(values, format, (32,)).values, values)


def test_stochastic_16_bit_scales_are_rounded_away_from_zero():
    x = generate_weights()
    options = {"block_shape": 128, "rounding": "stochastic", "key": jax.random.key(0)}
    signed, unsigned = jax.jit(
        lambda x: [
            jt.quantize_blocks(x, f, scale_dtype="bfloat16", **options) for f in ("int4", "uint4")
        ]
    )(x)
    assert abs(x / np.float32(signed.scales)).max() <= 7
    codes = x / np.float32(unsigned.scales) + np.float32(unsigned.zero_points)
    assert 0 <= codes.min() <= codes.max() <= 15


@pytest.mark.parametrize(("format", "options"), [("nvfp4", {"tensor_scale": 0.01}), ("uint4", {})])
def test_search_selects_the_same_scales_in_every_context(format, options):
    x = generate_weights()[::6].astype("bfloat16")
    options = options | {"format": format, "block_shape": 16, "scale_rule": "mse"}

    def search(x):
        return jt.quantize_blocks(x, **options).scales

    expected = search(x)
    mesh = jax.make_mesh((4,), ("a",), devices=jax.devices("cpu"))
    sharded = jax.jit(search).lower(shard_array(x, mesh, "a")).compile()
    assert not find_collectives(sharded)
    assert_same_bits(sharded(shard_array(x, mesh, "a")), expected)
    platform = {"nvfp4": "cuda", "uint4": "tpu"}[format]
    fused = export_for_platform(
        platform, lambda x: jax.lax.map(jax.vmap(search), (x / 2).reshape(2, -1, 128) * 2)
    )
    assert_same_bits(fused(np.float32(x)).reshape(expected.shape), expected)


@pytest.mark.usefixtures("fast_compilation")
def test_search_exports_with_a_symbolic_block_and_has_the_identity_derivative():
    def call(x):
        fn = functools.partial(
            jt.fake_quantize_blocks, format="int4", block_shape=-1, scale_rule="mse"
        )
        return jax.jvp(fn, [x], [x])

    x, aval = generate_weights()[:8], jax.ShapeDtypeStruct(export.symbolic_shape("m, n"), "float32")
    values, tangent = export.export(jax.jit(call))(aval).call(x)
    assert_same_bits(tangent, x)
    default = compute_expected_blocks(x, "int4", (-1,)).values
    assert (
        sum_squared_errors(values, x, 128).sum() < 0.95 * sum_squared_errors(default, x, 128).sum()
    )


@pytest.mark.parametrize(("format", "length"), [("nvfp4", 16), ("uint4", 32)])
def test_search_stores_at_most_4_bytes_per_element(format, length, on_cpu):
    x = jax.ShapeDtypeStruct((512, 1024), "bfloat16")
    search = jax.jit(lambda x: jt.quantize_blocks(x, format, block_shape=length, scale_rule="mse"))
    assert search.lower(x).compile().memory_analysis().temp_size_in_bytes <= 4 * x.size
