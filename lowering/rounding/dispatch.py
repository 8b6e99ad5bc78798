"""Selects the fastest exact kernel for each operation and dtype."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...tiling.operations import Op, RoundingMode
from ..backends import Backend
from ..conversions import count_truncated_bits, downcast_exact, upcast_to_float32
from ..formats.bits import canonicalize_negative_zero, from_bits, to_bits
from ..formats.dtypes import is_integral
from ..formats.float_format import FloatFormat, get_float_format
from . import bitwise_kernels, float_kernels
from .float_kernels import UnaryFn
from .rules import get_floor, get_rules, identity


class OpKernels(NamedTuple):
    """The implementations of one operation."""

    float_impl: Callable[[UnaryFn, Array], Array] | None  # also takes the backend's floor
    bitwise_impl: Callable[[Array, FloatFormat], Array]
    integer_impl: UnaryFn = identity


NON_ROUNDING_KERNELS = {
    Op.SIGN: OpKernels(
        None, bitwise_kernels.sign, lambda x: x if x.dtype == jnp.bool else lax.sign(x)
    ),
    Op.FRAC: OpKernels(float_kernels.frac, bitwise_kernels.frac, jnp.zeros_like),
}


def apply_exact_op(backend: Backend, op: Op, x: Array) -> Array:
    """Returns the C library's result of `op` for every element, in the dtype of `x`."""
    kernels = _select_kernels(backend, op, x)
    if is_integral(x.dtype):
        return kernels.integer_impl(x)
    converts_slowly = x.dtype.itemsize == 1 and x.dtype not in backend.native_dtypes
    if kernels.float_impl is None or converts_slowly:
        return apply_bitwise_kernel(backend, op, x)
    return downcast_exact(backend, apply_float_kernel(backend, op, x), x.dtype)


def apply_float_kernel(backend: Backend, op: Op, x: Array) -> Array:
    """As `apply_exact_op`, but the result is float32 or float64."""
    float_impl = _select_kernels(backend, op, x).float_impl
    assert float_impl is not None
    return float_impl(get_floor(backend), upcast_to_float32(backend, x))


def apply_bitwise_kernel(backend: Backend, op: Op, x: Array) -> Array:
    """As `apply_exact_op`, but `x` is never upcast."""
    fmt, bits = get_float_format(x.dtype), to_bits(x)
    result = _select_kernels(backend, op, x).bitwise_impl(bits, fmt)
    if not fmt.has_negative_zero:
        result = canonicalize_negative_zero(result, bits, fmt)
    return from_bits(result, x.dtype)


def _select_kernels(backend: Backend, op: Op, x: Array) -> OpKernels:
    if op in NON_ROUNDING_KERNELS:
        return NON_ROUNDING_KERNELS[op]
    rule = get_rules(backend)[RoundingMode(op)]
    if x.dtype in backend.native_dtypes and not count_truncated_bits(get_float_format(x.dtype)):
        rule = rule._replace(preprocess=rule.preprocess_float16)
    bitwise_impl = functools.partial(bitwise_kernels.round_to_integral, rule.threshold)
    return OpKernels(lambda floor, x: rule.round_to_integral(x), bitwise_impl)
