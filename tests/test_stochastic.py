"""Stochastic rounding. The seeds are fixed, and each bound is five standard deviations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits

import jax_trunc as jt
from jax_trunc.testing import bit_patterns, compare, reference

KEY = jax.random.key(0)
cast_stochastically = functools.partial(jt.cast, rounding="stochastic", key=KEY)
DESTINATIONS = ["bfloat16", "float16", "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu", "int8"]


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("to", DESTINATIONS)
def test_result_is_a_neighbour_so_a_value_that_fits_is_kept(to, source):
    x = bit_patterns(source)[:: 11 if source == "float64" else 1]
    result = np.asarray(cast_stochastically(x, to))
    below, above = (reference(rounding, x, to=to) for rounding in ("floor", "ceil"))
    with np.errstate(invalid="ignore"):
        assert_same_bits(result, np.where(result == above, above, below))
    assert not compare(result, below)
    assert not compare(result, above)


def test_noise_does_not_carry_out_of_a_nan():
    x = np.repeat(np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001]), 100).view("float32")
    assert np.isnan(np.asarray(cast_stochastically(x, "bfloat16"))).all()


@pytest.mark.parametrize(
    ("to", "values"),
    [
        ("int8", [0.3, -0.3, 100.99, 1e-4]),
        ("int32", [2.0**22 + 0.5, 2.0**20 + 0.125]),
        ("bfloat16", [1.001, -3.14159, 1e-40, -3e-41]),
        ("float16", [1.0001, -777.77, 1e-7, -1e-8]),
        ("float8_e4m3fn", [0.3, -440, 0.001, -0.0001]),
        ("float4_e2m1fn", [0.1, -5]),
        ("float8_e8m0fnu", [1.1, 1.3 * 2.0**-127]),
    ],
)
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_it_is_unbiased(to, values, source):
    x, sample_count = np.array(values, source), 10**6 if to == "int8" else 2**17
    results = np.asarray(cast_stochastically(np.repeat(x[:, None], sample_count, 1), to)).astype(
        float
    )
    below, above = (reference(rounding, x, to=to).astype(float) for rounding in ("floor", "ceil"))
    probability, frequency = (x - below) / (above - below), (results == above[:, None]).mean(1)
    np.testing.assert_array_less(
        abs(frequency - probability), 5 * np.sqrt(probability * (1 - probability) / sample_count)
    )


def test_quantize_and_fake_quantize_are_unbiased_and_agree():
    x, options = jnp.full(2**17, -0.13), {"dtype": "uint8", "zero_point": 9, "key": KEY}
    codes = jt.quantize(x, 0.5, rounding="stochastic", **options)
    values = jt.fake_quantize(x, 0.5, rounding="stochastic", **options)
    assert_same_bits(values, (np.float32(codes) - 9) * 0.5)
    assert abs(np.mean(values) + 0.13) < 5 * 0.25 / np.sqrt(x.size)


def sample_bernoulli(to, key):
    """Returns -1 and 1 with equal probability."""
    tie = 0.5 if to == "int8" else 1 + 2.0**-8
    return np.sign(np.float32(cast_stochastically(jnp.full((512, 1024), tie), to, key=key)) - tie)


def assert_uncorrelated(first, second):
    assert abs(np.mean(first * second)) < 5 / np.sqrt(first.size)


@pytest.mark.parametrize("to", ["int8", "bfloat16"])
def test_neighbours_and_rows_are_uncorrelated(to):
    samples = sample_bernoulli(to, KEY).ravel()
    for lag in (*range(1, 9), 1023, 1025, *(2**power for power in range(4, 19))):
        assert_uncorrelated(samples[lag:], samples[:-lag])


@pytest.mark.parametrize("to", ["int8", "bfloat16"])
def test_keys_are_uncorrelated_at_every_shift(to):
    others = [*map(jax.random.key, (1, 2, 2**31)), *jax.random.split(KEY), np.uint32([1, 0])]
    spectrum = np.fft.rfft(sample_bernoulli(to, KEY).ravel())
    for key in others:
        samples = sample_bernoulli(to, key).ravel()
        by_shift = np.fft.irfft(spectrum * np.fft.rfft(samples).conj())
        assert np.abs(by_shift).max() < 6 * np.sqrt(samples.size)  # the largest of 2**19


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_vmap_equals_a_loop(impl):
    x, keys = jnp.full((3, 200), 0.5), jax.random.split(jax.random.key(0, impl=impl), 3)

    def call(x, key):
        return cast_stochastically(x, "int8", key=key)

    looped = np.stack([call(x[0], key) for key in keys])
    assert_same_bits(jax.vmap(call)(x, keys), looped)
    assert_same_bits(jax.jit(jax.vmap(call, (None, 0)))(x[0], keys), looped)
    assert_same_bits(jax.vmap(call, (1, None))(x.T, keys[0]), looped[[0, 0, 0]])
    assert len({row.tobytes() for row in looped}) == 3


def test_noise_follows_the_row_major_index_and_either_kind_of_key():
    flat = cast_stochastically(jnp.full(120, 0.5), "int8")
    shaped = cast_stochastically(jnp.full((2, 3, 20), 0.5), "int8", key=jax.random.PRNGKey(0))
    assert_same_bits(shaped.ravel(), flat)
    with jax.enable_x64(True):
        assert_same_bits(cast_stochastically(jnp.full(120, 0.5, "float32"), "int8"), flat)


def test_noise_does_not_repeat_after_2_to_the_32_elements():
    @jax.jit
    def compute_row_prefixes():  # XLA computes only the slice
        return cast_stochastically(jnp.full((3, 2**31), 0.5), "int8")[:, :64]

    first, _, third = np.asarray(compute_row_prefixes())
    assert_same_bits(first, cast_stochastically(jnp.full(64, 0.5), "int8"))
    assert 10 < np.count_nonzero(first != third) < 54
