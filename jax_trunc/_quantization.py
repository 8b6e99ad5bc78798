"""The public functions that round into another format, element by element."""

import functools
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

from ._host_values import apply_in_64_bits, check_overflow, downcast, is_float64_without_x64
from ._primitives.cast import cast_p
from ._primitives.dequantize import dequantize_p
from ._primitives.elementwise import bind_operands
from ._primitives.fake_cast import fake_cast_p
from ._primitives.fake_quantize import fake_quantize_p
from ._primitives.quantize import quantize_p
from ._validation import as_array, as_float_array
from .lowering.formats.dtypes import FLOAT32, can_carry_tangent
from .lowering.formats.float_format import FloatFormat
from .lowering.quantization.operands import (
    canonicalize_step,
    canonicalize_zero_point,
    prepare_operands,
)
from .lowering.specs import (
    QuantizationSpec,
    RoundingName,
    canonicalize_result_dtype,
    make_cast_spec,
    make_dequantize_spec,
    make_fake_cast_spec,
    make_quantize_spec,
)

__all__ = ["cast", "dequantize", "fake_cast", "fake_quantize", "quantize"]


def cast(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    rounding: RoundingName,
    saturate: bool | None = None,
    key: Array | None = None,
) -> Array:
    """Rounds the exact value of `x` into `dtype`, once: Ascend C's `Cast` with a `RoundMode`.

    Subnormals are exact, and zeros keep their sign where the format has one. NaN stays NaN, but
    becomes 0 in integers and `float4_e2m1fn`. The derivative is that of `astype`, except that it
    is zero for `float8_e8m0fnu`, and a `TypeError` for other floats of 8 bits or fewer.

    Args:
        x: Floats of any dtype that `trunc` accepts.
        dtype: Any of those floats, `float8_e8m0fnu`, or an integer of 2 to 64 bits. 64 bits need
            `jax_enable_x64`.
        rounding: `"trunc"`, `"floor"`, `"ceil"`, `"round"` (ties to even), `"round_away"` (ties
            away from zero), `"odd"` (the neighbour whose last bit is set), or `"stochastic"` (a
            random neighbour, without bias).
        saturate: If true, values that overflow, and infinities, become the largest finite value.
            If false, they overflow as in IEEE 754, to NaN if there is no infinity. By default only
            floats of 8 bits or fewer saturate. Integers and `float4_e2m1fn` always do.
        key: A PRNG key, for `"stochastic"` only.

    Returns:
        An array of `dtype`, with the shape and sharding of `x`.

    See also:
        `fake_cast`, for training; `cast_tree`; `quantize`, which divides by a step first.

    Examples:
        >>> cast(jnp.array([0.3, 500.0]), "float8_e4m3fn", rounding="floor").tolist()
        [0.28125, 448.0]
    """
    spec = make_cast_spec(dtype, rounding, saturate)
    return apply_in_64_bits(
        _get_jitted_function(cast_p, spec), as_float_array("cast", x), None, None, key
    )


def fake_cast(
    x: ArrayLike,
    dtype: DTypeLike | FloatFormat,
    *,
    rounding: RoundingName,
    saturate: bool | None = None,
    key: Array | None = None,
) -> Array:
    """Computes the value of `cast`, but in the dtype of `x`, so that gradients can flow.

    The derivative is one, and zero where the value saturated. NaN stays NaN in every format.

    Args:
        x, rounding, key: As in `cast`.
        dtype: A signed float that `cast` accepts, `float6_e2m3fn`, `float6_e3m2fn`, `"tf32"` or a
            `FloatFormat`.
        saturate: As in `cast`; a `FloatFormat` does not saturate by default. A rounded value beyond
            the range of `x` overflows or saturates in the same way, at the largest value that both
            formats represent.

    Returns:
        An array with the shape, dtype and sharding of `x`.

    See also:
        `cast`; `FloatFormat`; `fake_quantize`, which divides by a step first.

    Examples:
        >>> fake_cast(jnp.array([0.3, 500.0]), "float8_e4m3fn", rounding="round")
        Array([3.125e-01, 4.480e+02], dtype=float32)
    """
    x = as_float_array("fake_cast", x)
    is_narrowed = is_float64_without_x64(x)
    spec = make_fake_cast_spec(dtype, rounding, saturate, FLOAT32 if is_narrowed else x.dtype)
    return apply_in_64_bits(_get_jitted_function(fake_cast_p, spec), x, None, None, key)


def quantize(
    x: ArrayLike,
    step: ArrayLike | None = None,
    *,
    dtype: DTypeLike,
    rounding: RoundingName,
    zero_point: ArrayLike | None = None,
    bounds: tuple[int, int] | None = None,
    key: Array | None = None,
    straight_through: bool = False,
) -> Array:
    """Computes the codes `clip(rounding(x / step) + zero_point, *bounds)`: ONNX's `QuantizeLinear`.

    The quotient is NumPy's `float32(x) / float32(step)`, or float64 for float64 `x`, except that
    zero over zero is zero, and that it never underflows to zero.

    Args:
        x: Floats of any dtype that `trunc` accepts.
        step: The scale: floats, `float8_e8m0fnu` or integers that broadcast against `x`.
        dtype: Integers of 2 to 64 bits, in which NaN becomes the code of zero; float32 or float64,
            which store integer codes and preserve NaN, infinities and `-0.0`; or a float of 8 or 4
            bits, for which the code is `cast(x / step, dtype, saturate=True)`, without
            `zero_point` or `bounds`.
        rounding: As in `cast`.
        zero_point: The code of zero: integers within the bounds that broadcast like `step`. A
            traced one cannot be checked, and is clamped to `dtype`.
        bounds: The static minimum and maximum code. By default those of an integer `dtype`.
        key: A PRNG key, for `"stochastic"` only.
        straight_through: If true, float32 and float64 codes have the derivatives of `x / step`
            where they are finite, not clipped, and not zero over zero. Otherwise it is zero.

    Returns:
        An array of `dtype`, with the broadcast shape of `x`, `step` and `zero_point`.

    See also:
        `dequantize`, its inverse; `fake_quantize`, for training; `quantize_blocks`.

    Examples:
        >>> quantize(jnp.array([-1.0, 0.3, 99.0]), 0.25, dtype="int8", rounding="round").tolist()
        [-4, 1, 127]
    """
    spec = make_quantize_spec(dtype, rounding, bounds)
    if straight_through and not can_carry_tangent(spec.dtype):
        raise TypeError(
            f"{spec.dtype} codes have no derivative; use fake_quantize, or dtype=float32 with "
            "straight_through"
        )
    x = as_float_array("quantize", x)
    operands = (*_canonicalize_scaling(spec, x.dtype, step, zero_point), key)
    fn = _get_jitted_function(quantize_p, spec, straight_through=bool(straight_through))
    codes = apply_in_64_bits(fn, x, *operands)
    if spec.dtype == FLOAT32 and is_float64_without_x64(x):
        check_overflow(codes, x, operands[0])
    return codes


def fake_quantize(
    x: ArrayLike,
    step: ArrayLike,
    *,
    dtype: DTypeLike,
    rounding: RoundingName,
    zero_point: ArrayLike | None = None,
    bounds: tuple[int, int] | None = None,
    key: Array | None = None,
) -> Array:
    """Computes `(code - zero_point) * step` for the codes of `quantize`. NaN stays NaN.

    The derivatives are those of learned step size quantisation. Where the code is not clipped they
    are 1 with respect to `x` and `code - zero_point - x / step` with respect to `step`; elsewhere 0
    and `code - zero_point`. A NaN element, and an infinite code or step, have derivative 0.

    Args:
        x, step, dtype, rounding, zero_point, bounds, key: As in `quantize`.

    Returns:
        The product of `dequantize`, in the dtype of `x`.

    See also:
        `quantize`, which returns the codes.

    Examples:
        >>> fake_quantize(jnp.array([0.3, 99.0]), 0.25, dtype="int8", rounding="round").tolist()
        [0.25, 31.75]
    """
    if step is None:
        raise TypeError("fake_quantize needs a step; pass step=1 to round to integers")
    spec, x = make_quantize_spec(dtype, rounding, bounds), as_float_array("fake_quantize", x)
    operands = (*_canonicalize_scaling(spec, x.dtype, step, zero_point), key)
    is_narrowed = is_float64_without_x64(x)
    fn = _get_jitted_function(fake_quantize_p, spec, dtype=FLOAT32 if is_narrowed else x.dtype)
    values = apply_in_64_bits(fn, x, *operands)
    if is_narrowed:
        check_overflow(values, x)
    return values


def dequantize(
    codes: ArrayLike,
    step: ArrayLike,
    *,
    zero_point: ArrayLike | None = None,
    dtype: DTypeLike = "float32",
) -> Array:
    """Computes `(codes - zero_point) * step`, the inverse of `quantize`: ONNX's `DequantizeLinear`.

    The difference is exact, and the product is computed in float32 (float64 for that `dtype`),
    subnormals included. The derivatives are those of the product, for floats of over 8 bits, and
    zero where the other factor is not finite.

    Args:
        codes: Codes of any dtype that `quantize` returns.
        step, zero_point: As in `quantize`.
        dtype: The float dtype of the result.

    Returns:
        An array of `dtype`, in which a product of finite factors saturates.

    See also:
        `quantize`; `fake_quantize`, which applies both.

    Examples:
        >>> dequantize(jnp.array([0, 128, 255], "uint8"), 0.5, zero_point=128).tolist()
        [-64.0, 0.0, 63.5]
    """
    if step is None:
        raise TypeError("dequantize needs a step; pass step=1 for codes without one")
    dtype, codes = canonicalize_result_dtype(dtype), as_array("codes", codes)
    if not isinstance(codes, Array):
        codes = downcast("codes", codes)
    spec = make_dequantize_spec(codes.dtype)
    scaling = _canonicalize_scaling(spec, dtype, step, zero_point)
    return _get_jitted_function(dequantize_p, spec, dtype=dtype)(codes, *scaling, None)


def _canonicalize_scaling(
    spec: QuantizationSpec, dtype: np.dtype, step: ArrayLike | None, zero_point: ArrayLike | None
) -> tuple[ArrayLike | None, ArrayLike | None]:
    if step is not None:
        step = canonicalize_step(as_array("step", step), dtype)
    if isinstance(step, jax.core.Tracer) and not can_carry_tangent(step.dtype):
        step = lax.stop_gradient(step)
    if zero_point is not None:
        zero_point = canonicalize_zero_point(as_array("zero_point", zero_point), spec)
    return step, zero_point


@functools.cache
def _get_jitted_function(
    primitive: Primitive, spec: QuantizationSpec, **params: Hashable
) -> Callable[..., Array]:
    """Through `jit`, an eager call is one dispatch and repeats no check of shapes or dtypes."""

    def bind(x: Array, step: Array | None, zero_point: Array | None, key: Array | None) -> Array:
        operands = prepare_operands(spec.rounding, x, step, zero_point, key)
        return bind_operands(primitive, operands, spec=spec, **params)

    bind.__name__ = bind.__qualname__ = primitive.name.removeprefix("jax_trunc.")
    return jax.jit(bind)
