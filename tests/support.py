import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np

import jax_trunc as jt
from jax_trunc.selfcheck.differential import LIBRARY_FUNCTIONS
from jax_trunc.testing import compare, oracle, reference
from jax_trunc.tiling import find_target

CAN_KEEP_SUBNORMALS = jax.__version_info__ >= (0, 12, 2)
ROUNDINGS = ("trunc", "floor", "ceil", "round", "round_away")
CAST_ROUNDINGS = (*ROUNDINGS, "odd")
GFLOAT_MODES = {
    "trunc": "TowardZero",
    "floor": "TowardNegative",
    "ceil": "TowardPositive",
    "round": "TiesToEven",
    "round_away": "TiesToAway",
}
TARGET_NAMES = ("ascend310p", "ascend910b", "ascend950")
TARGET_OPS = find_target("A2", None).ops
CALL_OPTIONS = {
    "plain": {},
    "count": {"count": 140},
    "tmp_bytes": {"tmp_bytes": 1024},
    "everything": {"count": 140, "dst": 7, "tmp_bytes": 1024, "target": "ascend310p"},
}


def assert_same_bits(actual, expected):
    report = compare(actual, expected)
    assert report.ok, str(report)


def make_random_array(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).uniform(-6, 6, shape).astype(dtype)


def compute_expected(op, x, count=None, dst=None, target=None, tmp_bytes=None):
    """The oracle for a call with options, of which `tmp_bytes` must have no effect."""
    x = np.asarray(x)
    result = np.broadcast_to(np.asarray(x if dst is None else dst, x.dtype), x.shape).copy()
    result.reshape(-1)[:count] = reference(op, x, target=target).reshape(-1)[:count]
    return result


def apply_all_ops(x, **options):
    """All the operations that take these options, to compile as one program."""
    ops = find_target(options["target"], None).ops if options.get("target") else LIBRARY_FUNCTIONS
    return {op: LIBRARY_FUNCTIONS[op](x, **options) for op in ops}


def apply_all_casts(x, step, key):
    """One call of each kind that the quantising primitive takes."""
    stochastic_options = {"rounding": "stochastic", "key": key}
    shifted = {"dtype": "uint8", "zero_point": (step > 1).astype("int32"), "bounds": (0, 15)}
    return [
        jt.cast(x, "float8_e4m3fn", rounding="floor"),
        jt.cast(x, "bfloat16", **stochastic_options),
        jt.quantize(x, step, **shifted, **stochastic_options),
        jt.quantize(x, step, dtype="float4_e2m1fn", rounding="round"),
        jt.fake_quantize(x, step, rounding="round", **shifted),
    ]


def assert_all_ops_match(results, x, **options):
    assert len(results) >= 6
    for op, result in results.items():
        report = compare(result, compute_expected(op, x, **options))
        assert report.ok, f"{op}: {report}"


@np.errstate(all="ignore")
def compute_exact_quotient(x, step):
    """NumPy's, except that 0 / 0 is zero and that nothing underflows."""
    compute_dtype = np.float64 if x.dtype == np.float64 else np.float32
    x, step = x.astype(compute_dtype), np.asarray(step).astype(compute_dtype)
    divisor = np.where((x == 0) & (step == 0), np.copysign(1, step), step)
    quotient = x / divisor.astype(compute_dtype)
    underflowed = (quotient == 0) & (x != 0) & np.isfinite(step)
    return np.where(underflowed, np.copysign(compute_dtype(1e-30), quotient), quotient)


@np.errstate(all="ignore")
def compute_expected_codes(x, step, rounding, dtype):
    quotient = compute_exact_quotient(x, step)
    if dtype in ("float32", "float64"):
        return oracle.ROUNDINGS[rounding](quotient).astype(dtype)
    return reference(rounding, quotient, to=dtype)


@np.errstate(all="ignore")
def compute_expected_values(x, step, rounding, dtype):
    """The oracle for `fake_quantize`."""
    quotient = compute_exact_quotient(x, step)
    codes = compute_expected_codes(x, step, rounding, dtype).astype(quotient.dtype)
    step = np.asarray(step).astype(codes.dtype)
    values = np.where(np.isnan(quotient), np.nan, codes * step)
    saturated = reference("round", values, to=x.dtype, saturate=True)
    has_finite_factors = np.isfinite(codes) & np.isfinite(step)
    return np.where(has_finite_factors, saturated, reference("round", values, to=x.dtype))


def export_for_platform(platform, fn):
    """Runs on the CPU the program that `fn` lowers to for another platform.

    Where XLA can, it keeps subnormals for CUDA as a GPU does. Otherwise it flushes them, as it does
    when it folds a constant.
    """
    options = {"xla_cpu_ftz": False} if platform == "cuda" and CAN_KEEP_SUBNORMALS else {}
    checks = [jax.export.DisabledSafetyCheck.platform()]
    exporter = jax.export.export(jax.jit(fn), platforms=[platform], disabled_checks=checks)
    return lambda *args: jax.jit(exporter(*args).call, compiler_options=options)(*args)


def make_mesh(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type, axis_type), devices=jax.devices("cpu"))


def shard_array(x, mesh, *spec):
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


def find_collectives(compiled):
    pattern = r"all-gather|all-reduce|all-to-all|collective-|reduce-scatter"
    return set(re.findall(pattern, compiled.as_text()))


def run_python(code, *args, **options):
    process = subprocess.run(
        [sys.executable, "-c", code, *args], capture_output=True, text=True, timeout=120, **options
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def load_recipes(page_name, *function_names):
    """Runs the Python examples of a page in docs/: all, or those that define these functions."""
    page = (Path(__file__).parents[1] / "docs" / page_name).read_text("utf-8")
    names = {"jax": jax, "jnp": jax.numpy}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if all(f"def {name}(" in example for name in function_names):
            exec(example, names)
    return SimpleNamespace(**names)
