"""`count`, `dst`, `tmp_bytes` and `target`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    LIBRARY_FUNCTIONS,
    TARGET_NAMES,
    TARGET_OPS,
    apply_all_ops,
    assert_all_ops_match,
    assert_same_bits,
    compute_expected,
    make_random_array,
)

import jax_trunc as jt
from jax_trunc import tiling
from jax_trunc.lowering.formats.dtypes import FLOAT_DTYPES
from jax_trunc.testing import bit_patterns, reference


class TestUpstreamMatrix(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_four_call_forms_on_256_elements(self):
        for target in (None, *TARGET_NAMES):
            for dtype in ("float16", "float32"):
                x, dst = make_random_array(256, dtype), make_random_array(256, dtype, seed=1)

                def run_call_signatures(x, dst, target=target):
                    call = functools.partial(jt.trunc, x, target=target)
                    return (
                        call(),
                        call(count=200, dst=dst),
                        call(tmp_bytes=512),
                        call(count=200, dst=dst, tmp_bytes=512),
                    )

                results = self.variant(run_call_signatures)(x, dst)
                for result, count in zip(results, (None, 200, None, 200), strict=True):
                    assert_same_bits(result, compute_expected("trunc", x, count, dst, target))


@pytest.mark.parametrize("size", [0, 1, 127, 128, 129, 256, 300])
def test_sizes_and_counts_around_block_edges(size):
    x, dst = make_random_array(size, "float16"), make_random_array(size, "float16", seed=1)
    counts = sorted({n for n in (0, 1, 127, 128, 129, size - 1, size) if 0 <= n <= size})
    call = functools.partial(jt.trunc, tmp_bytes=512)
    static = jax.jit(lambda x, dst: [(call(x, count=n), call(x, count=n, dst=dst)) for n in counts])
    traced = jax.jit(lambda x, dst, n: (call(x, count=n), call(x, count=n, dst=dst)))
    for count, results in zip(counts, static(x, dst), strict=True):
        for in_place, onto_dst in (results, traced(x, dst, count)):
            assert_same_bits(in_place, compute_expected("trunc", x, count))
            assert_same_bits(onto_dst, compute_expected("trunc", x, count, dst))


@pytest.mark.parametrize("target", TARGET_NAMES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_each_target_chain_equals_the_oracle_on_every_pattern(target, dtype):
    x = bit_patterns(dtype)
    assert_all_ops_match(
        jax.jit(functools.partial(apply_all_ops, target=target))(x), x, target=target
    )


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        *((d, None) for d in FLOAT_DTYPES),
        *((d, t) for d in ("float16", "float32") for t in TARGET_NAMES[:2]),
    ],
    ids=str,
)
def test_tail_pass_may_round_any_value_twice(dtype, target):
    # The tail pass overlaps the pass before it, so rounding a result must leave it alone.
    x = bit_patterns(dtype)
    looping = [
        op for op in TARGET_OPS if tiling.split_count(4096, x.itemsize, op=op, target=target)
    ]
    for op in looping if target else LIBRARY_FUNCTIONS:
        once = reference(op, x, target=target)
        assert_same_bits(reference(op, once, target=target), once)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:5] + FLOAT_DTYPES[-2:], ids=str)
def test_tmp_bytes_never_changes_a_result(dtype):
    x = np.resize(bit_patterns(dtype), 70_001)
    with jax.enable_x64(dtype == np.float64):
        assert_all_ops_match(jax.jit(functools.partial(apply_all_ops, tmp_bytes=4000))(x), x)


@pytest.mark.parametrize(
    ("op", "target", "dtype", "values", "expected"),
    [
        ("trunc", "310P", "float32", [np.nan, np.inf, -3e9, -0.5], [0, 2**31, -(2**31), 0]),
        ("ceil", "310P", "float16", [np.nan, np.inf, -np.inf, -0.5], [0, 65504, -65504, 0]),
        ("round", "A2", "float32", [np.nan, -np.inf, 3e9, -0.0], [np.nan, -np.inf, 3e9, 0]),
        ("trunc", "950", "float16", [np.nan, np.inf, -0.5], [np.nan, np.inf, 0]),
        ("sign", "A3", "float32", [np.nan, -0.0, -np.inf], [0, 0, -1]),
        ("frac", "A2", "float32", [-3, -0.0, np.inf, -1.25], [0, -0.0, np.nan, -0.25]),
        ("frac", "310P", "float32", [2.0**32], [2.0**31]),
        ("floor", "310B", "float16", [-0.0, -0.5], [0, -1]),
    ],
)
def test_target_specific_values(op, target, dtype, values, expected):
    result = getattr(jt, op)(np.array(values, dtype), target=target)
    assert_same_bits(result, np.array(expected, dtype))


def test_count_runs_in_row_major_order():
    x = make_random_array((3, 4, 5))
    call = jax.jit(lambda n: jt.ceil(x, count=n))
    for count in range(x.size + 1):
        assert_same_bits(call(count), compute_expected("ceil", x, count))


@pytest.mark.parametrize(
    ("count", "dtype", "effect"),
    [(-5, "int32", 0), (10**9, "int32", 600), (2**32 - 1, "uint32", 600), (127, "int8", 127)],
)
def test_traced_count_is_clamped(count, dtype, effect):
    x = make_random_array((2, 300))
    result = jt.trunc(x, count=jnp.asarray(np.array(count, dtype)))
    assert_same_bits(result, compute_expected("trunc", x, effect))


def test_64_bit_count_does_not_wrap(x64):
    x = make_random_array(8)
    assert_same_bits(jt.trunc(x, count=jnp.int64(2**32 + 1)), np.trunc(x))


def test_new_traced_count_does_not_retrace():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def call(x, count):
        return jt.trunc(x, count=count, tmp_bytes=256)

    x = make_random_array(200)
    for count in (0, 70, 200):
        assert_same_bits(call(x, count), compute_expected("trunc", x, count))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2", "float32"])
@pytest.mark.parametrize("tmp_bytes", [None, 512])
def test_elements_past_count_keep_even_their_nan_payloads(dtype, tmp_bytes):
    dst = bit_patterns(dtype)
    x = np.ones((2, len(dst)), dtype)
    options = {"count": 200, "tmp_bytes": tmp_bytes}
    assert np.asarray(jt.trunc(x, dst=dst, **options))[1].tobytes() == dst.tobytes()
    for own in (dst, np.resize(dst, 2**16 + 1)):  # an odd length is computed in two parts
        assert np.asarray(jt.trunc(own, **options))[200:].tobytes() == own[200:].tobytes()


@pytest.mark.parametrize("dst", [0, -1.5, 0.1, float("nan"), float("-inf"), True])
def test_python_scalar_dst_is_a_fill(dst):
    x = make_random_array(4, "float16")
    assert_same_bits(jt.trunc(x, count=2, dst=dst), compute_expected("trunc", x, 2, dst))


def test_python_scalar_dst_may_come_through_jit():
    x = make_random_array(4, "bfloat16")
    call = jax.jit(lambda x, dst: jt.trunc(x, count=2, dst=dst))
    for dst in (0, 1.5):
        assert_same_bits(call(x, dst), compute_expected("trunc", x, 2, dst))


def test_dst_without_count_is_overwritten_entirely():
    x = make_random_array(4)
    assert_same_bits(jt.trunc(x, dst=np.zeros_like(x)), np.trunc(x))
