"""What `golden` covers, and that no fault within it passes."""

import itertools
import json
import zlib

import ml_dtypes
import numpy as np
import pytest

from jax_trunc.testing import bit_patterns, reference
from jax_trunc.testing.arrays import is_subnormal, view_as_uint
from jax_trunc.testing.inputs import generate_test_inputs
from jax_trunc.testing.kernel_spec import KernelSpec
from jax_trunc.testing.verification import verify_output
from jax_trunc.tiling import OPS
from jax_trunc.tiling.casts import _CAST_TABLES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # signalling NaNs

INPUT = "data/input/input_x.bin"
OP_CASES = [
    (op, dtype, None, target, None)
    for op, (dtype, target) in itertools.product(
        OPS, [("float16", "A2"), ("bfloat16", None), ("float32", "A2"), ("float64", None)]
    )
]
CAST_CASES = [
    (
        "trunc" if source == "float64" else "round",
        source,
        to,
        "950",
        (saturate and source != to) or None,
    )
    for (source, to), saturate in zip(_CAST_TABLES["ascend950"], itertools.cycle([None, True]))
]


def generate_inputs(op, dtype, to=None, target=None, saturate=None, count=None):
    """Returns the smallest input that has the full guarantee, in a larger tensor."""
    spec = KernelSpec(op, np.dtype(dtype), target, to and np.dtype(to), saturate)
    bit_width = ml_dtypes.finfo(dtype).bits
    count = count or (2 * 2**bit_width if bit_width <= 16 else 2**16)
    return spec, np.concatenate(list(generate_test_inputs(spec, count + 99, count, 0)))[:count]


def get_binades(x):
    fractions, exponents = np.frexp(np.float64(x))
    return np.where(np.isfinite(fractions) & (fractions != 0), 2 * exponents + (x < 0), 9999)


def list_classes(x):
    """Returns a mask for each class of input that kernels treat specially."""
    values = np.float64(x)
    masks = [np.isnan(values), np.isinf(values), values == 0, is_subnormal(x), values % 1 == 0.5]
    return [mask & (np.signbit(values) == is_negative) for mask in masks for is_negative in (0, 1)]


@pytest.mark.parametrize("case", OP_CASES + CAST_CASES, ids=lambda case: "-".join(map(str, case)))
def test_fault_on_any_binade_pattern_or_class_fails(case):
    spec, x = generate_inputs(*case)
    rng = np.random.default_rng(zlib.crc32(repr(case).encode()))
    domain = bit_patterns(spec.dtype)
    if domain.itemsize > 2:  # a sample that keeps every binade
        domain = domain[(view_as_uint(domain) % 7 == 0) | ~(abs(domain) > 1e-30) | np.isinf(domain)]
    domain = domain[~spec.is_omitted(domain)]
    assert not spec.is_omitted(x).any()
    binades, domain_binades = get_binades(x), np.unique(get_binades(domain))
    assert np.isin(domain_binades, binades).all()
    faults = [binades == binade for binade in rng.choice(domain_binades, 4)]
    if domain.itemsize <= 2:
        assert np.isin(view_as_uint(domain), view_as_uint(x)).all()
        faults += [view_as_uint(x) == bits for bits in rng.choice(view_as_uint(domain), 4)]
    pairs = zip(list_classes(x), list_classes(domain), strict=True)
    faults += [mask for mask, in_domain in pairs if in_domain.any()]
    expected = spec.compute_expected(x)
    assert verify_output(spec, x, expected, len(x))
    incorrect = np.where(expected == 3, 2, 3).astype(expected.dtype)
    for is_faulty in faults:
        actual = np.where(is_faulty, incorrect, expected)
        assert len(spec.find_mismatches(x, actual, expected)) == is_faulty.sum() > 0
    assert not verify_output(spec, x[is_faulty], actual[is_faulty], is_faulty.sum())


@pytest.mark.parametrize(
    ("dtype", "to", "tie_binade_count"),
    [("float32", None, 24), ("float32", "float16", 41), ("float64", "float32", 278)],
)
def test_wide_input_has_ties_lone_bits_nan_payloads_and_few_repeats(dtype, to, tie_binade_count):
    _, x = generate_inputs("round", dtype, to)
    bits, nmant = view_as_uint(x), ml_dtypes.finfo(dtype).nmant
    is_tie = reference("round", x, to=to) != reference("round_away", x, to=to)
    is_tie &= np.isfinite(x) & np.isin(bits - 1, bits) & np.isin(bits + 1, bits)
    # The ties of the second binade, such as 1.5, round the same way in both modes.
    assert len(np.unique(get_binades(x[is_tie]))) >= 2 * (tie_binade_count - 1)
    assert np.isin(
        2 ** np.arange(nmant, dtype=bits.dtype), bits[(x >= 1) & (x < 2)] % 2**nmant
    ).all()
    tie = view_as_uint(np.array(2 + (float(ml_dtypes.finfo(to).eps) if to else 0.5), dtype))
    assert np.isin(tie | 2 ** np.arange(nmant, dtype=bits.dtype), bits).all()
    assert len(np.unique(bits[np.isnan(x)])) >= 8
    assert len(np.unique(bits)) > len(x) / 2


def replace_magnitudes(low, high):
    def corrupt(x, y):
        magnitude = abs(x.astype("float64"))
        return np.where((magnitude > low) & (magnitude < high), np.full_like(y, 5), y)

    return corrupt


def clear_low_word(x, y):
    return np.where((abs(x) > 2**32) & (abs(x) < 2**62), y >> 32 << 32, y)


def round_without_nan_test(x, y):
    bits = x.view("uint32")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16").view("bfloat16")


@pytest.mark.parametrize(
    ("op", "dtype", "options", "size", "corrupt"),
    [
        ("ceil", "float32", "--target A2", 3000, replace_magnitudes(2.0**-100, 0.2)),
        ("frac", "float32", "--target A2", 3000, replace_magnitudes(2.0**33, 2.0**126)),
        ("rint", "float32", "--to bf16 --target A2", 32, replace_magnitudes(0.02, 0.2)),
        ("rint", "float32", "--to int64 --target A2", 1000, clear_low_word),
        ("rint", "float16", "--to float --target A2", 1000, replace_magnitudes(1e-7, 5e-5)),
        ("rint", "float8_e4m3fn", "--to float", 512, replace_magnitudes(0.42, 0.45)),
        ("rint", "float32", "--to bf16", 1000, round_without_nan_test),
        *(
            (
                "rint",
                "float16",
                "--to int8",
                size,
                lambda x, y: np.rint(x).astype("i4").astype("i1"),
            )
            for size in (8, 16, 32)
        ),
    ],
)
def test_small_tensor_exposes_a_wrong_kernel(cli, op, dtype, options, size, corrupt):
    options += f" --dtype {dtype} --shape {size}"
    fields = json.loads(cli(f"golden {op} --out data --json {options}")[1])
    expected = np.fromfile(fields["golden"], fields["to"] or dtype)
    corrupt(np.fromfile(INPUT, dtype), expected).tofile("y.bin")
    assert cli(f"verify {op} {INPUT} y.bin {options}")[0] == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--dtype half --shape 131072", ("patterns", 65536, 65536)),
        ("--dtype half --shape 131072 --target A2", ("patterns", 65536 - 2048, 65536)),
        ("--dtype float --shape 65536", ("binades", 554, 554)),
        ("--dtype float --shape 65536 --target A2", ("binades", 554 - 46, 554)),
        ("--dtype float4_e2m1fn --shape 32", ("patterns", 16, 16)),
    ],
)
def test_both_commands_report_the_coverage(cli, options, expected):
    for command in ("golden floor --out data", f"verify floor {INPUT} data/output/golden.bin"):
        coverage = json.loads(cli(f"{command} {options} --json")[1])["coverage"]
        assert coverage == dict(zip(("unit", "covered", "total"), expected, strict=True))


def test_coverage_of_own_data_counts_only_what_was_verified(cli):
    np.save("x", x := np.float32([1.5, 1.25, -1, 0, np.inf, 1e-40, 1e-41, 8]))
    np.save("y", np.floor(x))
    for options, count in (("", 5), ("--count 7", 4), ("--target A2", 3)):
        out = cli(f"verify floor x.npy y.npy {options}")[1]
        assert f"The input covers {count} of 554 float32 signed binades" in out


@pytest.mark.parametrize(
    ("x", "to", "accepted", "rejected"),
    [
        (np.float16(np.inf), "float32", [np.inf, np.finfo("float32").max], [65536, 0, np.nan]),
        (np.float32(-1e6), "float16", [-np.inf, -65504], [65504, 0, np.nan]),
        (np.float32(np.nan), "float16", [np.nan, 0], [-0.0, np.inf, 65504]),
        (np.float32(500), "float8_e4m3fn", [448, np.nan], [416, 0]),
    ],
)
def test_unstated_saturation_accepts_either_mode_and_nothing_else(cli, x, to, accepted, rejected):
    options = f"--dtype {x.dtype} --to {to} --target 950"
    assert "omits overflow, infinity and NaN" in cli(f"golden rint --shape 8 --out a {options}")[1]
    x.tofile("x.bin")
    for result in accepted + rejected:
        np.array(result, to).tofile("y.bin")
        status = cli(f"verify rint x.bin y.bin {options}")[0]
        assert status == (0 if any(result is each for each in accepted) else 1), result
