"""The choices that differ between platforms."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jax import Array

from ...tiling.operations import RoundingMode
from ..rounding.rules import RoundingRule
from ..xla_workarounds import Kernel


class BackendConfig(NamedTuple):
    """The kernels of one platform.

    Attributes:
        native_conversion_dtypes: The formats that one instruction converts to and from float32.
        divide, divide_by_power_of_two: Functions from `quantization.division`.
        multiply: A function from `quantization.multiplication`.
        hoist: Keeps the computation of small arrays out of the loop over `x`.
        broadcast: Expands a step or zero point, or an array derived from one, to the shape of `x`.
        map_unsharded: Runs an elementwise kernel on operands that broadcast to the first.
        map_sharded: The same, without slicing, which would move data between devices.
        max_fused_reduction_length: A longer reduction is split into stages.
        preserves_subnormals: Whether float32 arithmetic is known to do so.
        has_float64: Whether IEEE 754 float64 is known to exist.
        conversion_saturates: Whether a float beyond an integer dtype is known to saturate.
        decodes_via_float16: Whether float16 converts quickly, and with its subnormals.
        has_fast_path: Whether `quantization.fast_path` is worth its compile time.
        is_sharded: Whether the operands of this call are, or may be, sharded.
        may_have_nan: False where this call has ruled out NaN in `x` and the step.
        has_encoded_steps: Whether this call's step is the bytes of `float8_e8m0fnu`, a dtype
            that TPUs lack.
    """

    rules: Mapping[RoundingMode, RoundingRule]
    native_conversion_dtypes: tuple[np.dtype, ...]
    divide: Callable[["BackendConfig", Array, Array, bool], Array]
    divide_by_power_of_two: Callable[["BackendConfig", Array, Array, bool], Array]
    multiply: Callable[["BackendConfig", Array, Array, Array, bool], Array]
    hoist: Callable[[tuple[Array, ...], Array], tuple[Array, ...]]
    broadcast: Callable[[Array, Array], Array]
    make_prefix_mask: Callable[[Array, Array], Array]
    map_unsharded: Kernel
    map_sharded: Kernel
    max_fused_reduction_length: int | None = None
    preserves_subnormals: bool = False
    has_float64: bool = False
    conversion_saturates: bool = False
    decodes_via_float16: bool = False
    has_fast_path: bool = False
    is_sharded: bool = False
    may_have_nan: bool = True
    has_encoded_steps: bool = False

    def floor(self, x: Array) -> Array:
        return self.rules[RoundingMode.FLOOR].float_kernel(x)

    def map_elementwise(self, kernel: Kernel, *operands: Array) -> Array:
        return (self.map_sharded if self.is_sharded else self.map_unsharded)(kernel, *operands)

    def broadcast_terms(self, terms: tuple[Array, ...], x: Array) -> list[Array]:
        return [self.broadcast(term, x) for term in self.hoist(terms, x)]
