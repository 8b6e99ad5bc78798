"""No program around a call changes its result."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    CAST_ROUNDINGS,
    LIBRARY_FUNCTIONS,
    assert_same_bits,
    compute_expected_codes,
    compute_expected_values,
    make_random_array,
)

import jax_trunc as jt
from jax_trunc import lowering
from jax_trunc.testing import compare, reference

SHAPE = (16, 48)
# Each takes bytes and floats. Ties and integers are frequent, as they expose an error of one ULP.
PRODUCERS = {
    "integers / constant": lambda u, a, dtype: u.astype(dtype) / 100,
    "integers * constant": lambda u, a, dtype: u.astype(dtype) * 0.1,
    "signed integers": lambda u, a, dtype: (u.astype("int32") - 125).astype(dtype) * 0.3,
    "product": lambda u, a, dtype: (u.astype(dtype) + 1) * (2.5 / (u.astype(dtype) + 1)),
    "square": lambda u, a, dtype: jnp.square(u.astype(dtype) * 0.1),
    "quotient": lambda u, a, dtype: u.astype(dtype) / (u // 50 + 1).astype(dtype),
    "narrowing": lambda u, a, dtype: (a * 20).astype(dtype),
    "broadcast": lambda u, a, dtype: jnp.broadcast_to(u[:1].astype(dtype) * 41, SHAPE),
    "scalar": lambda u, a, dtype: jnp.full(SHAPE, u[0, 41].astype(dtype)),
    "constant": lambda u, a, dtype: jnp.full(SHAPE, 41, dtype),
    "transpose": lambda u, a, dtype: (u.reshape(SHAPE[::-1]).astype(dtype) * 0.7).T,
}
# Each is exact, or rounds once, so NumPy gives the same.
CONSUMERS = {
    "none": lambda y: y,
    "widening": lambda y: y.astype("float32"),
    "difference": lambda y: y.astype("float32") - np.float32(1.7),
    "transpose": lambda y: y.T,
    "slice": lambda y: y[3:, ::2],
    "maximum": lambda y: abs(y.astype("float32")).max(axis=1),
}


def iter_functions(rng, dtype):
    """Each function, with options drawn at random, and its oracle."""
    for op in LIBRARY_FUNCTIONS:
        yield op, LIBRARY_FUNCTIONS[op], functools.partial(reference, op)
    if dtype != "bfloat16":
        op = rng.choice(["round", "frac"])
        target_option = {"target": rng.choice(["310P", "A2", "950"])}
        if dtype != "float64":
            yield (
                target_option,
                functools.partial(LIBRARY_FUNCTIONS[op], **target_option),
                functools.partial(reference, op, **target_option),
            )
    rounding, step = rng.choice(CAST_ROUNDINGS), rng.choice([41.0, 0.1, 0.3, 0.5])
    for to in ("int8", rng.choice(["float16", "bfloat16", "float8_e4m3fn"])):
        cast = functools.partial(jt.cast, dtype=to, rounding=rounding)
        yield (to, rounding), cast, functools.partial(reference, rounding, to=to)
    options = {"step": step, "rounding": rounding, "dtype": rng.choice(["int8", "int32"])}
    for fn, oracle in (
        (jt.quantize, compute_expected_codes),
        (jt.fake_quantize, compute_expected_values),
    ):
        yield options, functools.partial(fn, **options), functools.partial(oracle, **options)


@pytest.mark.parametrize(
    ("producer", "dtype"),
    [
        (producer, dtype)
        for index, producer in enumerate(PRODUCERS)
        for dtype in ("float32", ("bfloat16", "float16", "bfloat16", "float64")[index % 4])
    ],
)
def test_any_producer_and_consumer(producer, dtype):
    rng = random.Random(f"{producer} {dtype}")
    inputs = np.arange(np.prod(SHAPE)).astype("uint8").reshape(SHAPE), make_random_array(SHAPE)
    produce = functools.partial(PRODUCERS[producer], dtype=dtype)
    cases = [(*each, rng.choice(list(CONSUMERS))) for each in iter_functions(rng, dtype)]

    def program(*copies):
        # With inputs of its own, each call is fused with a producer of its own.
        pairs = zip(cases, copies, strict=True)
        return [CONSUMERS[consumer](fn(produce(*own))) for (_, fn, _, consumer), own in pairs]

    with jax.enable_x64(dtype == "float64"):
        x = np.asarray(jax.jit(produce)(*inputs))
        results = jax.jit(program)(*[inputs] * len(cases))
    for (name, _, oracle, consumer), result in zip(cases, results, strict=True):
        report = compare(result, CONSUMERS[consumer](oracle(x)))
        assert report, f"{name}, then {consumer}: {report}"


def test_ties_of_a_fused_quotient_go_away_from_zero():
    call = jax.jit(lambda u: jt.round(u.astype("float32") / 100, ties="away"))
    assert call(np.array([50, 150], "uint8")).tolist() == [1, 2]


@pytest.mark.parametrize(
    "fn",
    [
        jt.floor,
        lowering.floor,
        lambda x: jt.sign(x, count=3, dst=x[::-1]),
        lambda x: jt.cast(x, "float16", rounding="round"),
        lambda x: jt.quantize(x, x[:1], dtype="int4", rounding="round"),
        lambda x: jt.fake_quantize(x, 2, dtype="int4", rounding="round"),
    ],
)
def test_4_bit_floats_in_a_small_loop(fn):
    x = np.arange(16, dtype="uint8").view("float4_e2m1fn").reshape(2, 8)
    assert_same_bits(lax.map(fn, x), jax.vmap(fn)(np.tile(x, (512, 1)))[:2])
