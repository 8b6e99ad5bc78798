"""The block-scaled formats: their values and bytes."""

import functools

import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits, make_random_array

import jax_trunc as jt
from jax_trunc.selfcheck.block_sweep import compare_blocks, generate_block_inputs
from jax_trunc.testing import bit_patterns
from jax_trunc.testing.block_oracle import CODE_DTYPES, MX_CODE_DTYPES, compute_expected_blocks

SCALE_RULES = ("floor", "rceil", "even")


def assert_matches_oracle(x, format, block_shape, **options):
    report = compare_blocks(x, format, block_shape, **options)
    assert report, f"{format}, {options}: {report}"


def round_trip(x, format, **options):
    return jt.dequantize_blocks(jt.quantize_blocks(x, format, **options))


# The others differ from one of these only in constants. `check` sweeps them all.
@pytest.mark.parametrize(
    "format",
    ["mxfp8_e5m2", "mxfp6_e2m3", "mxfp4", "mxint8", "nvfp4", "float8_e5m2", "int8", "uint8"],
)
def test_blocks_of_every_magnitude_equal_the_oracle(format):
    assert_matches_oracle(generate_block_inputs(np.dtype("float32")), format, (16,))


@pytest.mark.parametrize(
    ("format", "dtype", "rounding", "block_shape", "shape"),
    [
        ("mxfp4", "bfloat16", "ceil", (32,), (3, 50, 77)),
        ("mxfp8_e4m3", "float16", "odd", (32, 1), (70, 33)),
        ("mxint8", "float64", "floor", (32,), (1001,)),
        ("mxfp6_e3m2", "float8_e4m3fnuz", "round_away", (5,), (9, 33)),
        ("nvfp4", "float16", "trunc", (16, 16), (2, 40, 35)),
        ("float8_e4m3fn", "bfloat16", "round", (128, 128), (200, 300)),
        ("int4", "float16", "round", (-1, 1), (101, 9)),
        ("uint4", "bfloat16", "floor", (3, 1, 7), (8, 5, 20)),
    ],
)
def test_other_dtypes_roundings_and_shapes_equal_the_oracle(
    format, dtype, rounding, block_shape, shape
):
    source_dtype = np.dtype("float32" if dtype == "float64" else dtype)
    inputs = generate_block_inputs(source_dtype).astype(dtype)
    x = np.resize(inputs[:: len(inputs) * 32 // np.prod(shape) + 1], shape)
    with jax.enable_x64(dtype == "float64"):
        assert_matches_oracle(x, format, block_shape, rounding=rounding)


@pytest.mark.parametrize(
    ("format", "block_shape", "shape"),
    [
        ("mxfp4", (32,), (4096 + 109,)),  # an odd length is peeled
        ("uint4", (32, 1, 1), (5, 40, 3, 3)),  # the window's axes are merged
        ("mxfp8_e4m3", (32,), (2**12, 64)),  # a large operand is stored
    ],
)
def test_layouts_with_their_own_loops_equal_the_oracle(mock_cpu_count, format, block_shape, shape):
    options = {"format": format, "block_shape": block_shape}
    apply = jax.jit(
        lambda x: (jt.quantize_blocks(x, **options), jt.fake_quantize_blocks(x, **options))
    )
    # The first takes the fast kernel, and the second the exact one.
    for x in make_random_array(shape), np.resize(generate_block_inputs(np.dtype("f4")), shape):
        expected = jax.tree.leaves(compute_expected_blocks(x, **options))
        jax.tree.map(assert_same_bits, jax.tree.leaves(apply(x)), expected)


@functools.cache
def list_16_bit_magnitudes():
    with np.errstate(invalid="ignore"):
        return np.concatenate(
            [bit_patterns(name)[: 2**15].astype("float32") for name in ("bfloat16", "float16")]
        )


@pytest.mark.parametrize("format", MX_CODE_DTYPES)
def test_every_16_bit_amax_equals_the_oracle_under_every_scale_rule(format):
    x = list_16_bit_magnitudes()[:, None]
    quantize = functools.partial(jt.quantize_blocks, format=format)
    results = jax.jit(
        lambda x: {rule: quantize(x, scale_rule=rule).scales for rule in SCALE_RULES}
    )(x)
    for rule, scales in results.items():
        assert_same_bits(scales, compute_expected_blocks(x, format, (32,), scale_rule=rule).scales)


@pytest.mark.parametrize("format", MX_CODE_DTYPES)
def test_gfloat_agrees_with_the_oracle(format):
    name = {"mxfp4": "mxfp4_e2m1"}.get(format, format)
    fmt = getattr(gfloat.formats, f"format_info_{name}")
    x = generate_block_inputs(np.dtype("bfloat16"))
    x = x[np.isfinite(x.astype("float32")).all(1)][::16].astype("float32")
    x = abs(x) if format == "mxint8" else x  # gfloat also has the code -128
    expected = [
        gfloat.quantize_block(fmt, block, gfloat.compute_scale_amax) for block in np.float64(x)
    ]
    np.testing.assert_array_equal(
        compute_expected_blocks(x, format, (32,), scale_rule="floor").values, expected
    )


def test_partial_blocks_do_not_span_rows():
    x = np.repeat(np.float32([[96], [0.75]]), 48, 1)
    quantized = jt.quantize_blocks(x, "mxfp4")
    assert (quantized.scales.shape, quantized.shape, quantized.block_shape) == (
        (2, 2),
        (2, 48),
        (32,),
    )
    assert_same_bits(jt.dequantize_blocks(quantized), x)


def test_tiny_float16_block_survives():
    assert round_trip(np.full(32, 5e-6, "float16"), "mxfp8")[0] == np.float16(4.77e-6)


def test_infinite_code_stays_infinite_with_any_scale():
    codes = np.array([[np.inf, -np.inf, 57344]] * 2, "float8_e5m2")
    quantized = jt.QuantizedArray(codes, np.uint8([[254], [0]]), "mxfp8_e5m2")
    expected = [[np.inf, -np.inf, np.finfo("float32").max], [np.inf, -np.inf, 57344 * 2.0**-127]]
    assert jt.dequantize_blocks(quantized).tolist() == expected


def test_smallest_scale_yields_subnormal_values():
    quantized = jt.QuantizedArray(np.uint8([0x46, 0x02]), np.uint8([0]), "mxfp4", shape=(3,))
    assert jt.dequantize_blocks(quantized).tolist() == [2.0**-125, 2.0**-126, 2.0**-127]


@pytest.mark.parametrize(
    ("amax", "rule", "scale", "code"),
    [
        (np.nextafter(np.float32(32), 0), "floor", 2**-4, 448),
        (np.float32(56), "rceil", 1 / 8, 448),
        (np.nextafter(np.float32(56), 99), "rceil", 1 / 4, 224),
        (np.float32(31), "even", 1 / 8, 256),
    ],
)
def test_scale_rules_at_their_thresholds(amax, rule, scale, code):
    quantized = jt.quantize_blocks(amax[None], "mxfp8", scale_rule=rule)
    assert (quantized.scales.tolist(), quantized.codes.tolist()) == ([scale], [code])


def test_nvfp4_scale_may_be_subnormal():
    quantized = jt.quantize_blocks(np.float32([[2688, 0, 0], [3 / 512, 1 / 512, 1e-6]]), "nvfp4")
    assert (quantized.tensor_scale, quantized.scales.tolist()) == (1, [[448], [2**-9]])
    assert quantized.codes.tolist()[1] == [3, 1, 0]


@pytest.mark.parametrize("tensor_scale", [1, 3e-40])
def test_nvfp4_tensor_scale_may_be_given(tensor_scale):
    x = generate_block_inputs(np.dtype("float32"))
    assert_matches_oracle(x, "nvfp4", (16,), tensor_scale=tensor_scale)


@pytest.mark.parametrize(
    "format", ["mxfp8", "nvfp4", "uint4"]
)  # the oracle's inputs cover the rest
def test_zero_blocks_stay_zero_and_infinity_affects_only_its_block(format):
    fake_quantize = functools.partial(jt.fake_quantize_blocks, format=format, block_shape=(16,))
    x = make_random_array((2, 32))
    assert not np.any(fake_quantize(0 * x))
    x[0, 16:] = 0
    expected = np.array(fake_quantize(x))
    x[0, 20], expected[0, 16:] = np.inf, np.nan
    assert_same_bits(fake_quantize(x), expected)


@pytest.mark.parametrize("values", [[10, 11, 12], [5, 5, 5], [-3, -2, -1], [3e38, -3e38, 0]])
def test_unsigned_codes_are_within_half_a_step(values):
    x = np.float32(values)
    quantized = jt.quantize_blocks(x, "uint8", block_shape=(-1,))
    assert abs(np.float64(jt.dequantize_blocks(quantized)) - x).max() <= 0.501 * quantized.scales[0]


@pytest.mark.parametrize(("format", "options"), [("mxfp4", {}), ("nvfp4", {"tensor_scale": 1.03})])
def test_stochastic_rounding_is_unbiased(format, options):
    x = jnp.tile(jnp.array([7.5, 7.5, 1.1, 0.3]), (2**14, 8))
    options = options | {"block_shape": (32,), "rounding": "stochastic", "key": jax.random.key(0)}
    values = round_trip(x, format, **options)
    assert_same_bits(jt.fake_quantize_blocks(x, format, **options), values)
    np.testing.assert_allclose(np.float64(values).reshape(-1, 4).mean(0), x[0, :4], atol=5 / 2**8.5)


@pytest.mark.parametrize("format", ["uint4", "uint8", "int4", "float8_e4m3fn", "mxint8", "nvfp4"])
def test_stochastic_rounding_clips_nothing(format):
    x = generate_block_inputs(np.dtype("float16")).astype("float32")
    is_finite = np.isfinite(x).all(1)
    x[0], x[1] = np.resize([-1.4, 13.6], 32), np.resize([-1e-3, 15], 32)
    options = {"block_shape": 32, "rounding": "stochastic", "key": jax.random.key(0)}
    quantized = jt.quantize_blocks(x, format, **options)
    if format.startswith("uint"):
        assert not np.asarray(quantized.zero_points)[~is_finite].any()
    x, quantized = (
        x[is_finite],
        jax.tree.map(lambda a: np.asarray(a)[is_finite] if a.ndim else a, quantized),
    )
    info = (jnp.iinfo if "int" in format else jnp.finfo)(CODE_DTYPES[format])
    steps = np.float64(quantized.scales) / (64 if format == "mxint8" else 1)
    steps *= float(quantized.tensor_scale or 1)
    codes = x / steps + (np.float64(quantized.zero_points) if info.min == 0 else 0)
    limit, error = float(info.max), float(info.max) * 2.0**-23  # the scale is rounded to float32
    assert max(float(info.min), -limit) - error <= codes.min() <= codes.max() <= limit + error
    if format == "uint4":
        assert (quantized.zero_points[0], steps[0]) == (2, pytest.approx(13.6 / 13))
        assert (
            steps * 14 <= np.ptp(np.float64(np.c_[x, 0 * x]), 1)[:, None] * 1.000001 + 1e-30
        ).all()


def test_invalid_tensor_scale_array_makes_non_zero_blocks_nan():
    x = np.float32([[1, -12, 3.2, 4], [0, 0, 0, 0]])
    for tensor_scale in jnp.float32([0, -1, np.inf, np.nan]):
        for fn in (round_trip, jt.fake_quantize_blocks):
            assert_same_bits(
                fn(x, "nvfp4", tensor_scale=tensor_scale), x * np.float32([[np.nan], [1]])
            )


def test_earlier_code_is_in_the_low_nibble():
    assert jt.quantize_blocks(np.float32([0.5, -6, 1.5, 2]), "mxfp4").data.tolist() == [0xF1, 0x43]
    odd_length = jt.quantize_blocks(
        np.float32([-7, 1, -2]), "int4", block_shape=4, scale_rule="amax"
    )
    assert odd_length.data.tolist() == [0x19, 0x0E]


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "int4", "uint4"])
def test_codes_are_unpacked_into_their_own_dtype(format):
    quantized = jt.quantize_blocks(make_random_array((3, 7)), format, block_shape=(-1,))
    if "fp6" in format and jax.__version_info__ < (0, 12, 2):
        with pytest.raises(TypeError, match="no float6_e2m3fn arrays"):
            _ = quantized.codes
        return
    codes = np.asarray(quantized.codes)
    assert codes.dtype == CODE_DTYPES[format]
    zero_points = 0 if quantized.zero_points is None else np.float32(quantized.zero_points)
    expected = (codes.astype("float32") - zero_points) * np.float32(quantized.scales)
    assert_same_bits(jt.dequantize_blocks(quantized), expected)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_empty_arrays_keep_their_shape(shape):
    for format in ("nvfp4", "uint4"):
        assert round_trip(np.zeros(shape, "float32"), format, block_shape=(-1,)).shape == shape


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "fp4"}, ValueError, "unknown format 'fp4'.*mxfp4"),
        ({"format": "int8"}, ValueError, "needs a block_shape"),
        ({"block_shape": (0,)}, ValueError, "block_shape needs positive"),
        ({"block_shape": ()}, ValueError, "block_shape needs positive"),
        ({"block_shape": (-2,)}, ValueError, "block_shape must be at least"),
        ({"block_shape": (2.0,)}, TypeError, "block_shape must be a static integer"),
        ({"block_shape": (2, 2, 2)}, ValueError, "block_shape .* has more axes"),
        ({"scale_rule": "ceil"}, ValueError, "has no scale_rule 'ceil'.*floor, rceil, even, mse"),
        (
            {"format": "nvfp4", "scale_rule": "floor"},
            ValueError,
            "has no scale_rule 'floor'; use one of amax, mse",
        ),
        (
            {"format": "uint4", "block_shape": 4, "scale_rule": "signed_max"},
            ValueError,
            "has no scale_rule",
        ),
        (
            {"format": "float8_e5m2", "block_shape": 4, "scale_rule": "mse"},
            ValueError,
            "has no scale_rule",
        ),
        ({"scale_rule": "mse", "rounding": "trunc"}, ValueError, "needs rounding='round'"),
        (
            {"format": "int8", "block_shape": 4, "scale_rule": "signed_max", "rounding": "ceil"},
            ValueError,
            "would reverse rounding='ceil'",
        ),
        ({"scale_dtype": "float16"}, ValueError, "omit scale_dtype"),
        (
            {"format": "int8", "block_shape": 4, "scale_dtype": "int8"},
            ValueError,
            "scale_dtype must be",
        ),
        ({"tensor_scale": 1}, ValueError, "only format 'nvfp4' has a tensor_scale"),
        ({"format": "nvfp4", "tensor_scale": [1, 0]}, ValueError, "tensor_scale must be positive"),
        (
            {"format": "nvfp4", "tensor_scale": [1, 2, 3]},
            ValueError,
            "tensor_scale must be a scalar",
        ),
        ({"x": np.array([1e39, 1.0])}, ValueError, r"float32 cannot represent x, 1e\+39"),
        ({"rounding": "stochastic"}, ValueError, "needs a key"),
        ({"x": np.ones(4, "int32")}, TypeError, "dtype int32; convert x"),
    ],
)
def test_invalid_arguments(options, error, message):
    for fn in (jt.quantize_blocks, jt.fake_quantize_blocks):
        with pytest.raises(error, match=message):
            fn(**{"x": np.ones((2, 4), "float32"), "format": "mxfp4"} | options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scales": np.ones((2, 2), "uint8")}, ValueError, r"scales must have shape \(2, 1\)"),
        ({"scales": np.ones((2, 1), "float32")}, TypeError, "scales .* must be float8_e8m0fnu"),
        ({"data": np.ones((2, 8), "float32")}, TypeError, "data .* must be uint8"),
        ({"data": np.ones((2, 2), "int32")}, TypeError, r"view\('uint8'\); .*'float4_e2m1fn'"),
        (
            {"format": "int4", "block_shape": 16, "data": np.ones((2, 2), "int32")},
            TypeError,
            "'uint4' and zero_points=8",
        ),
        (
            {"format": "int4", "block_shape": 16, "data": np.ones((2, 8), "int8")},
            TypeError,
            r"view\('uint8'\); .*astype\('int4'\)",
        ),
        ({"format": "int4", "block_shape": 16}, TypeError, r"view\('float8_e8m0fnu'\).*astype"),
        ({"shape": (2, 14)}, ValueError, r"shape \(2, 14\) does not fit data"),
        ({"zero_points": np.ones((2, 1), "uint8")}, ValueError, "has no zero_points"),
        ({"tensor_scale": 1.0}, ValueError, "has no tensor_scale"),
        ({"format": "nvfp4"}, ValueError, "needs tensor_scale, which is 1"),
        (
            {"format": "nvfp4", "tensor_scale": np.ones(3)},
            ValueError,
            "tensor_scale must be a scalar",
        ),
        (
            {"format": "uint4", "block_shape": 16, "scales": np.ones((2, 1))},
            ValueError,
            "needs zero_points",
        ),
        ({"dtype": "int8"}, TypeError, "dtype must be one of"),
    ],
)
def test_arrays_that_do_not_fit_each_other(options, error, message):
    arrays = {"data": np.ones((2, 8), "uint8"), "scales": np.ones((2, 1), "uint8")}
    with pytest.raises(error, match=message):
        jt.QuantizedArray(**arrays | {"format": "mxfp4"} | options)
