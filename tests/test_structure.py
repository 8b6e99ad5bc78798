"""The package's names, and the tables that describe an operation."""

import ast
import tomllib
from pathlib import Path
from typing import get_args

import ml_dtypes
import numpy as np
import pytest
from support import LIBRARY_FUNCTIONS

import jax_trunc as jt
from jax_trunc import lowering
from jax_trunc.lowering.backends import CPU, CUDA, PORTABLE
from jax_trunc.lowering.formats.float_format import FLOAT_FORMATS
from jax_trunc.lowering.rounding.dispatch import NON_ROUNDING_KERNELS
from jax_trunc.lowering.rounding.rules import get_rules
from jax_trunc.lowering.specs import RoundingName
from jax_trunc.testing import oracle
from jax_trunc.tiling import OPS, Op, operations

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ["jax_trunc", "lowering", "tiling"]


@pytest.mark.parametrize(
    "table",
    [
        operations.OPERATIONS,
        [*operations.ROUNDING_OPS, *NON_ROUNDING_KERNELS],
        oracle.OPERATIONS,
        LIBRARY_FUNCTIONS,
    ],
    ids=["descriptions", "kernels", "oracle", "functions"],
)
def test_each_table_has_an_entry_for_each_operation(table):
    assert set(table) == set(Op)
    assert all(isinstance(key, Op) for key in table)


def test_each_backend_has_a_rule_for_each_deterministic_mode():
    for backend in (PORTABLE, CPU, CUDA):
        assert set(get_rules(backend)) == set(operations.DETERMINISTIC_MODES)
    assert set(get_args(RoundingName)) == set(operations.RoundingMode)


@pytest.mark.parametrize("dtype", FLOAT_FORMATS, ids=str)
def test_each_float_format_describes_its_dtype(dtype):
    fmt, info = FLOAT_FORMATS[dtype], ml_dtypes.finfo(dtype)
    assert (fmt.bit_width, fmt.mantissa_bits, fmt.max_finite) == (
        info.bits,
        info.nmant,
        float(info.max),
    )
    assert not fmt.is_signed or fmt.min_subnormal == float(info.smallest_subnormal)
    infinity, nan, negative_zero = np.array([np.inf, np.nan, -0.0]).astype(dtype).astype(float)
    assert (fmt.has_infinity, fmt.has_nan) == (np.isinf(infinity), np.isnan(nan))
    assert not fmt.is_signed or fmt.has_negative_zero == np.signbit(negative_zero)


LAYERS = [
    ["formats"],
    ["backends", "indexing", "specs", "xla_workarounds"],
    ["context", "conversions"],
    ["rounding"],
    ["quantization"],
    ["ascend", "blocks"],
    ["__init__"],
]


def list_imported_units(path):
    """Yields the module or package directly in `lowering/` that each relative import names."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package[: len(package) + 1 - node.level]
            for alias in node.names:
                parts = (*base, *(node.module.split(".") if node.module else ()), alias.name)
                if parts[0] == "lowering":
                    yield parts[1]


def test_imports_in_lowering_run_one_way():
    ranks = {unit: rank for rank, layer in enumerate(LAYERS) for unit in layer}
    edges = {
        (path.relative_to(ROOT).with_suffix("").parts[1], imported)
        for path in (ROOT / "lowering").rglob("*.py")
        for imported in list_imported_units(path)
    }
    assert ("blocks", "quantization") in edges
    assert {(a, b) for a, b in edges if a != b and ranks[b] >= ranks[a]} == set()


def test_package_list_is_complete():
    paths = [path for name in SOURCE_DIRECTORIES for path in (ROOT / name).rglob("__init__.py")]
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in paths}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    expected = {name if name.startswith("jax_trunc") else f"jax_trunc.{name}" for name in packages}
    assert set(listed["packages"]) == expected


def test_each_function_has_a_pallas_version():
    assert set(lowering.__all__) == {*OPS, "cast", "quantize"}


def test_dir_lists_what_is_public_and_no_more():
    functions = [*OPS, "cast", "dequantize", "fake_quantize", "quantize", "QuantizedArray"]
    functions += ["FloatFormat", "apply_updates", "cast_tree", "fake_cast", "wrap_optimizer"]
    functions += ["dequantize_blocks", "fake_quantize_blocks", "quantize_blocks"]
    assert set(dir(jt)) == {*functions, "trunc_p", "lowering", "testing", "tiling", "__version__"}


def test_version_is_the_same_everywhere(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capsys.readouterr().out == f"jax-trunc {jt.__version__}\n"
    assert f"## {jt.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def find_private_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            parts = node.module.split(".") if node.module else []
            names = [*parts, *(alias.name for alias in node.names)]
            # Only a module of the importer's own package may be private.
            for name in names[1 if node.level == 1 else 0 :] if parts or node.level > 1 else ():
                if name.startswith("_") and not name.endswith("__"):
                    yield f"{path.name}: {name}"


@pytest.mark.parametrize("directory", [*SOURCE_DIRECTORIES, "benchmarks"])
def test_no_package_imports_anothers_private_names(directory):
    paths = list((ROOT / directory).rglob("*.py"))
    assert paths
    assert [name for path in paths for name in find_private_imports(path)] == []
