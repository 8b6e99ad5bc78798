"""What the jaxpr and the lowered program hold."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    LIBRARY_FUNCTIONS,
    TARGET_NAMES,
    TARGET_OPS,
    apply_all_ops,
    assert_same_bits,
    export_for_platform,
    make_random_array,
)

import jax_trunc as jt
from jax_trunc import tiling


def lower_function(fn, size, dtype, **options):
    x = jax.ShapeDtypeStruct((size,), dtype)
    return jax.jit(functools.partial(fn, **options), donate_argnums=0).lower(x)


def find_conversions(text):
    return re.findall(r"stablehlo\.convert.*\(tensor<\d+x(\w\d\d)>\) -> tensor<\d+x(\w+)>", text)


@pytest.mark.parametrize("options", [{}, {"count": 3, "dst": 0, "tmp_bytes": 512, "target": "A2"}])
def test_call_is_one_equation_without_effects(options):
    jaxpr = jax.make_jaxpr(functools.partial(jt.trunc, **options))(make_random_array(300))
    assert [equation.primitive for equation in jaxpr.eqns] == [jt.trunc_p]
    assert not jaxpr.effects


def test_jaxpr_shows_whose_primitives_they_are():
    equations = jax.make_jaxpr(apply_all_ops)(make_random_array(3)).eqns
    assert [each.primitive.name for each in equations] == [
        f"jax_trunc.{op}" for op in LIBRARY_FUNCTIONS
    ]


def test_jaxpr_tells_formats_with_the_same_widths_apart():
    calls = [
        functools.partial(jt.fake_cast, dtype=f"float8_e4m3{suffix}", rounding="round")
        for suffix in ("", "fn", "fnuz", "b11fnuz")
    ]
    assert len({str(jax.make_jaxpr(call)(np.float32(1))) for call in calls}) == 4


def test_params_equal_plain_values_and_bind_as_such():
    x = make_random_array(1000, "float16")
    call = functools.partial(jt.trunc, tmp_bytes=1100, target="310P")
    params = {"split": (256, None), "chain": "v200", "straight_through": False}
    assert jax.make_jaxpr(call)(x).eqns[0].params == params
    assert_same_bits(jt.trunc_p.bind(x, **params), call(x))


@pytest.mark.parametrize(
    ("dtype", "params", "message"),
    [
        ("float32", {"chain": "bogus"}, "unknown chain 'bogus'.*v200"),
        ("int32", {"chain": "v200"}, "got int32"),
        ("float32", {"split": 32}, "split must be"),
        ("float32", {"split": (0, None)}, "split must be"),
        ("float32", {"split": (2, 4)}, "length in split"),
        ("float32", {"straight_through": "no"}, "straight_through must be"),
        ("float32", {"target": "A2"}, "unknown params.*target"),
    ],
)
def test_bad_params_are_rejected(dtype, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jt.trunc_p.bind(make_random_array(8, dtype), **params)


def test_primitive_binds_without_params():
    x = make_random_array(8)
    assert_same_bits(jt.trunc_p.bind(x), np.trunc(x))


@pytest.mark.parametrize("op", TARGET_OPS)
@pytest.mark.parametrize("target", [None, *TARGET_NAMES])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_there_is_a_loop_exactly_when_the_split_calls_for_one(op, target, dtype):
    for count, tmp_bytes in ((1000, None), (1000, 1024), (64, 1024)):
        text = lower_function(
            LIBRARY_FUNCTIONS[op], 1000, dtype, count=count, tmp_bytes=tmp_bytes, target=target
        ).as_text()
        passes = 1
        if tmp_bytes:
            split = tiling.split(count, tmp_bytes, np.dtype(dtype).itemsize, op=op, target=target)
            passes = split.loop_count + bool(split.tail)
        assert text.count("stablehlo.while") == (passes > 1)
        if passes > 1:
            assert f"sizes = [{split.split_count}]" in text
            assert re.search(rf"cond {{\s+%\w+ = stablehlo.constant dense<{passes}>", text)


@pytest.mark.parametrize(
    ("target", "dtype", "expected"),
    [
        ("ascend310p", "float32", [("f32", "i32"), ("i32", "f32")]),
        ("ascend310p", "float16", [("f16", "f32"), ("f32", "i32"), ("i32", "f32"), ("f32", "f16")]),
        ("ascend910b", "float32", []),
        ("ascend910b", "float16", [("f16", "f32"), ("f32", "f16")]),
        ("ascend950", "float32", []),
        ("ascend950", "float16", []),
    ],
)
@pytest.mark.parametrize("tmp_bytes", [None, 512])
def test_casts_are_the_targets_own(target, dtype, expected, tmp_bytes):
    program = lower_function(jt.trunc, 1000, dtype, target=target, tmp_bytes=tmp_bytes)
    assert find_conversions(program.as_text()) == expected


IN_PLACE = ["float16", "float32", *["bfloat16"] * (jax.__version_info__ >= (0, 11, 2))]


@pytest.mark.parametrize("dtype", IN_PLACE)
def test_split_loop_stays_within_its_scratch(dtype):
    compiled = lower_function(jt.trunc, 2**20 + 77, dtype, tmp_bytes=16384).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 16384 + 1024


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
def test_loop_never_widens_the_whole_array_so_it_stays_linear(dtype):
    text = lower_function(jt.trunc, 4998, dtype, tmp_bytes=512).compile().as_text()
    assert " while(" in text
    assert not re.search(r"\bf(16|32)\[4998\]", text)


def test_program_does_not_grow_with_the_number_of_blocks():
    def count_lines(size):
        with jax.disable_jit():
            return len(
                lower_function(jt.trunc, size, "float16", tmp_bytes=512).as_text().splitlines()
            )

    assert count_lines(1000) == count_lines(10**8)


@pytest.mark.parametrize("op", LIBRARY_FUNCTIONS)
def test_division_fuses_into_the_same_pass(op):
    compiled = lower_function(lambda x: LIBRARY_FUNCTIONS[op](3 / x) * 2, 4096, "float32").compile()
    assert compiled.as_text().count(" fusion(") == 1


HUGE = jax.ShapeDtypeStruct((2**31 + 5,), jnp.float8_e4m3fn)


@pytest.mark.parametrize("options", [{"count": 2**31 + 1}, {"tmp_bytes": 512}])
def test_what_32_bits_cannot_address_needs_x64(options):
    call = jax.jit(functools.partial(jt.trunc, **options))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        call.lower(HUGE)
    with jax.enable_x64(True):
        text = call.lower(HUGE).as_text()
    assert "i64>" in text
    assert "xi32>" not in text


def test_huge_array_needs_no_x64_for_a_small_count():
    assert jax.jit(jt.trunc).lower(HUGE).out_info.shape == HUGE.shape

    def slice_result(count):  # XLA computes only the slice, whose indices exceed 2**32
        return jt.trunc(jnp.full((3, 2**31), 1.5, HUGE.dtype), count=count)[:, :3]

    for call in (jax.jit(slice_result), export_for_platform("cuda", slice_result)):
        assert call(np.int32(2)).tolist() == [[1, 1, 1.5], [1.5] * 3, [1.5] * 3]
        assert call(np.uint32(2**31 + 1)).tolist() == [[1] * 3, [1, 1.5, 1.5], [1.5] * 3]


def test_batch_too_large_for_the_loop_is_rejected():
    matrix = jax.ShapeDtypeStruct((2**16, 2**16), HUGE.dtype)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.eval_shape(jax.vmap(functools.partial(jt.trunc, tmp_bytes=512)), matrix)


@pytest.mark.parametrize(
    ("operands", "name"), [((1, np.ones(3, "float32")), "dst"), ((np.ones(3, "int32"),), "count")]
)
def test_abstract_evaluation_checks_operand_shapes(operands, name):
    with pytest.raises(ValueError, match=rf"{name} of shape \(3,\)"):
        jax.eval_shape(jt.trunc_p.bind, np.ones(4, "float32"), *operands)
