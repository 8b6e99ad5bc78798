"""`jax.export`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from support import (
    CALL_OPTIONS,
    apply_all_casts,
    apply_all_ops,
    assert_all_ops_match,
    assert_same_bits,
    compute_expected,
    make_random_array,
    run_python,
)

import jax_trunc as jt
from jax_trunc.lowering.formats.dtypes import FLOAT_DTYPES

pytestmark = pytest.mark.usefixtures("fast_compilation")


def export_function(fn, shape, dtype, *more):
    x = jax.ShapeDtypeStruct(export.symbolic_shape(shape), dtype)
    return export.export(jax.jit(fn), platforms=("cpu", "cuda", "tpu"))(x, *more)


@pytest.mark.parametrize("form", CALL_OPTIONS)
def test_every_call_form_exports_with_symbolic_shapes(form):
    program = export_function(
        functools.partial(apply_all_ops, **CALL_OPTIONS[form]), "rows, columns", "float16"
    )
    for shape in ((1, 3), (7, 100)):
        x = make_random_array(shape, "float16")
        assert_all_ops_match(program.call(x), x, **CALL_OPTIONS[form])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[1:], ids=str)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerator_program_contains_that_backends_kernels(dtype, platform):
    def call(x):
        return jt.round(x), jt.quantize(x, 0.3, dtype="int8", rounding="floor")

    x = jax.ShapeDtypeStruct((8, 128), dtype)
    text = export.export(jax.jit(call), platforms=[platform])(x).mlir_module()
    operations = set(re.findall(r"stablehlo\.(\w+) .*x128x(\w+)>", text))
    is_native = dtype.itemsize > 1 or (
        platform == "cuda" and dtype in ("float8_e4m3fn", "float8_e5m2")
    )
    is_bitwise = ("minimum", "i8") in operations
    assert is_bitwise != is_native
    assert not is_native or ("round_nearest_even", "f32") in operations
    # CUDA multiplies by a float64 reciprocal. Others divide, and correct with an int32 remainder.
    division = {("multiply", "f64"), ("divide", "f32"), ("multiply", "i32")} & operations
    cuda_division = {("multiply", "f64")}
    portable_division = {("divide", "f32"), ("multiply", "i32")}
    assert division == (cuda_division if platform == "cuda" else portable_division)
    assert not re.search(r"stablehlo\.(custom_call|while)", text)


def test_casts_and_quantisation_export_with_symbolic_shapes():
    def call(x, key):
        return apply_all_casts(x, jnp.abs(x[:, :1]), key)

    key = jax.random.PRNGKey(0)
    program = export_function(call, "rows, columns", "float32", key)
    x = make_random_array((7, 100))
    jax.tree.map(assert_same_bits, program.call(x, key), call(x, key))


def test_count_may_be_a_symbolic_dimension():
    program = export_function(
        lambda x: jt.trunc(x, count=x.shape[0] - 1, tmp_bytes=256), "n", "float32"
    )
    x = make_random_array(200)
    assert_same_bits(program.call(x), compute_expected("trunc", x, 199))


LOADER = """
import pathlib, sys
import jax, numpy as np

program = jax.export.deserialize(bytearray(pathlib.Path("program").read_bytes()))
np.savez("results", *program.call(np.load("x.npy"), np.int32(333)))
assert "jax_trunc" not in sys.modules
"""


def test_serialised_function_runs_without_the_library(tmp_path):
    def call(x, count):
        return jt.floor(x, count=count, tmp_bytes=512), jt.quantize(
            x, 41, dtype="int32", rounding="trunc"
        )

    x = make_random_array(500, "float16") * 100
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "program").write_bytes(
        export_function(call, "n", x.dtype, jnp.int32(0)).serialize()
    )
    run_python(LOADER, cwd=tmp_path)
    with np.load(tmp_path / "results.npz") as results:
        assert_same_bits(results["arr_0"], compute_expected("floor", x, 333))
        assert_same_bits(results["arr_1"], (x.astype("float32") / 41).astype("int32"))
