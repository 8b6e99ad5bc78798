"""The six rounding functions."""

from typing import Literal

from jax import Array
from jax.typing import ArrayLike

from ._rounding_dispatch import dispatch_rounding
from ._validation import Count
from .tiling import Op, TargetLike
from .tiling.operations import get_round_op

__all__ = ["ceil", "floor", "frac", "round", "sign", "trunc"]


def trunc(
    x: ArrayLike,
    decimals: int = 0,
    *,
    count: Count | None = None,
    dst: ArrayLike | None = None,
    tmp_bytes: int | None = None,
    target: TargetLike | None = None,
    straight_through: bool = False,
) -> Array:
    """Rounds toward zero, exactly as C's `trunc`: Ascend C's `Trunc`.

    NaN and infinities are unchanged, and zeros keep their sign. By default this lowers to one
    elementwise pass that fuses with adjacent operations.

    Args:
        x: Floats of 4, 8, 16, 32 or 64 bits, integers or booleans.
        decimals: A static number of decimal places; a negative one rounds to tens, hundreds and so
            on. `x` is read as the shortest decimal that identifies it, so 1.15 is 1.15.
        count: Rounds only this many elements, in row-major order. A JAX scalar may be traced, may
            differ per row under `vmap`, and is clamped to `[0, x.size]`. A Python or NumPy integer
            outside that range is a `ValueError`.
        dst: Supplies the elements past `count`, and receives their gradient; by default `x` does.
            An array of the dtype of `x` that broadcasts to its shape, a Python integer that fits
            exactly, or a Python float that does not round to zero or infinity.
        tmp_bytes: A static scratch size. Runs Ascend's split loop, which never changes the result
            and is never needed for speed. Below `min_value` it is a `ValueError`.
        target: An Ascend target, such as `"Ascend910B3"`, whose cast chain and special values to
            emulate. Only for float16 and float32.
        straight_through: Makes the derivative one instead of zero.

    Returns:
        An array with the shape, dtype, weak type and sharding of `x`.

    See also:
        `floor`, `ceil` and `round`; `frac`, which returns the remainder.

    Examples:
        >>> trunc(jnp.array([2.75, -2.75, -0.5])).tolist()
        [2.0, -2.0, -0.0]
        >>> print(trunc(jnp.array([1.15, 9.999]), 2))
        [1.15 9.99]
    """
    return dispatch_rounding(Op.TRUNC, x, count, dst, tmp_bytes, target, straight_through, decimals)


def floor(
    x: ArrayLike,
    decimals: int = 0,
    *,
    count: Count | None = None,
    dst: ArrayLike | None = None,
    tmp_bytes: int | None = None,
    target: TargetLike | None = None,
    straight_through: bool = False,
) -> Array:
    """Rounds toward negative infinity, exactly as C's `floor`.

    Subnormals are not flushed. NaN, infinities and `-0.0` are unchanged.

    Args:
        x, decimals, count, dst, tmp_bytes, target, straight_through: As in `trunc`.

    Returns:
        An array with the shape, dtype, weak type and sharding of `x`.

    See also:
        `ceil`, `trunc` and `round`.

    Examples:
        >>> floor(jnp.array([2.75, -1e-40])).tolist()
        [2.0, -1.0]
    """
    return dispatch_rounding(Op.FLOOR, x, count, dst, tmp_bytes, target, straight_through, decimals)


def ceil(
    x: ArrayLike,
    decimals: int = 0,
    *,
    count: Count | None = None,
    dst: ArrayLike | None = None,
    tmp_bytes: int | None = None,
    target: TargetLike | None = None,
    straight_through: bool = False,
) -> Array:
    """Rounds toward positive infinity, exactly as C's `ceil`.

    Subnormals are not flushed. NaN and infinities are unchanged, and zeros keep their sign.

    Args:
        x, decimals, count, dst, tmp_bytes, target, straight_through: As in `trunc`.

    Returns:
        An array with the shape, dtype, weak type and sharding of `x`.

    See also:
        `floor`, `trunc` and `round`.

    Examples:
        >>> ceil(jnp.array([1e-40, -0.5])).tolist()
        [1.0, -0.0]
    """
    return dispatch_rounding(Op.CEIL, x, count, dst, tmp_bytes, target, straight_through, decimals)


def round(
    x: ArrayLike,
    decimals: int = 0,
    *,
    ties: Literal["even", "away"] = "even",
    count: Count | None = None,
    dst: ArrayLike | None = None,
    tmp_bytes: int | None = None,
    target: TargetLike | None = None,
    straight_through: bool = False,
) -> Array:
    """Rounds to the nearest integer.

    NaN and infinities are unchanged, and zeros keep their sign.

    Args:
        ties: `"even"` is C's `rint`. `"away"` is C's `round`, which no Ascend target has.
        x, decimals, count, dst, tmp_bytes, target, straight_through: As in `trunc`.

    Returns:
        An array with the shape, dtype, weak type and sharding of `x`.

    See also:
        `trunc`, `floor` and `ceil`; `cast`, which rounds into another dtype.

    Examples:
        >>> round(jnp.array([2.5, -0.2]), ties="away").tolist()
        [3.0, -0.0]
    """
    return dispatch_rounding(
        get_round_op(ties), x, count, dst, tmp_bytes, target, straight_through, decimals
    )


def sign(
    x: ArrayLike,
    *,
    count: Count | None = None,
    dst: ArrayLike | None = None,
    tmp_bytes: int | None = None,
    target: TargetLike | None = None,
    straight_through: bool = False,
) -> Array:
    """Returns -1 for negative and 1 for positive elements.

    That includes subnormals and infinities. NaN, `0.0` and `-0.0` are unchanged.

    Args:
        x, count, dst, tmp_bytes, target, straight_through: As in `trunc`.

    Returns:
        An array with the shape, dtype, weak type and sharding of `x`.

    See also:
        `jax.numpy.sign`, which reads a subnormal as zero on the CPU.

    Examples:
        >>> sign(jnp.array([-3.0, 0.0, 1e-40])).tolist()
        [-1.0, 0.0, 1.0]
    """
    return dispatch_rounding(Op.SIGN, x, count, dst, tmp_bytes, target, straight_through)


def frac(
    x: ArrayLike,
    *,
    count: Count | None = None,
    dst: ArrayLike | None = None,
    tmp_bytes: int | None = None,
    target: TargetLike | None = None,
) -> Array:
    """Returns the fractional part, exactly as C's `modf`. The derivative is one.

    It has the sign of `x`. Infinities yield ±0, and NaN is unchanged.

    Args:
        x, count, dst, tmp_bytes, target: As in `trunc`.

    Returns:
        An array with the shape, dtype, weak type and sharding of `x`.

    See also:
        `trunc`, which returns the integer part.

    Examples:
        >>> frac(jnp.array([2.75, -3.0])).tolist()
        [0.75, -0.0]
    """
    return dispatch_rounding(Op.FRAC, x, count, dst, tmp_bytes, target, False)
