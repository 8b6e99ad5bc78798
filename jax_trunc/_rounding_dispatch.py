"""One call of a rounding function, from its arguments to its primitive."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import _validation, tiling
from ._host_values import downcast, is_float64_without_x64, round_host_value
from ._primitives.common import bind_with_pcast
from ._primitives.rounding import PRIMITIVES, check_dst_aval
from .lowering.ascend.split_loop import LoopConfig
from .lowering.formats.dtypes import check_input_dtype
from .lowering.formats.host_arrays import is_lossy_without_x64
from .lowering.quantization.decimal_kernels import ALL_DECIMALS
from .tiling import Op, Target, TargetLike
from .tiling.integers import check_static_int


class _StaticOptions(NamedTuple):
    op: Op
    loop_length: int | None  # a static count, or None for all of x
    tmp_bytes: int | None
    target: TargetLike | None
    straight_through: bool
    decimals: int


def dispatch_rounding(
    op: Op,
    x: ArrayLike,
    count: _validation.Count | None,
    dst: ArrayLike | None,
    tmp_bytes: int | None,
    target: TargetLike | None,
    straight_through: bool,
    decimals: int = 0,
) -> Array:
    """Checks host values on every call. Shapes and dtypes are checked when JAX traces."""
    is_host_value = not isinstance(x, Array)
    if is_host_value:
        x = _validation.as_array("x", x)
        if not isinstance(x, Array):  # XLA may abort on a dtype that it does not support
            check_input_dtype(op, np.asarray(x).dtype, allow_integers=True)
    if count is not None:
        count = _validation.canonicalize_count(count, np.size(x))
    if dst is not None:
        dst = _validation.canonicalize_dst(dst, x)
    if type(decimals) is not int:
        decimals = check_static_int("decimals", decimals, minimum=None)
    if decimals and tmp_bytes is not None:
        raise ValueError("Ascend's split loop has no decimals; omit tmp_bytes, or omit decimals")
    if is_host_value and (is_lossy_without_x64(x) or (decimals and is_float64_without_x64(x))):
        if count is not None and dst is None:
            dst = downcast("x", x)
        rounded = round_host_value(
            op, x, decimals, count if isinstance(count, np.integer) else None
        )
        # The call below then applies the other options, and changes no digit.
        x, decimals = (
            rounded.item() if type(x) in (int, float) else rounded,
            decimals and ALL_DECIMALS,
        )
    loop_length = None
    if tmp_bytes is not None:
        tmp_bytes = check_static_int("tmp_bytes", tmp_bytes)
        loop_length = int(count) if isinstance(count, np.integer) else None
    if not (target is None or isinstance(target, (str, Target))):
        target = str(target)  # so that it can be a cache key
    options = op, loop_length, tmp_bytes, target, bool(straight_through), decimals
    if isinstance(x, jax.core.Tracer):
        return _bind_rounding(_StaticOptions(*options), x, count, dst)
    return _get_jitted_function(options)(x, count, dst)


@functools.lru_cache(maxsize=1024)
def _get_jitted_function(options: tuple[object, ...]) -> Callable[..., Array]:
    """An eager call through `jit` takes a third of the time of a bare `bind`."""
    static_options = _StaticOptions._make(options)

    def apply_op(x: Array, count: Array | None, dst: Array | None) -> Array:
        return _bind_rounding(static_options, x, count, dst)

    apply_op.__name__ = apply_op.__qualname__ = str(static_options.op)
    return jax.jit(apply_op)


def _bind_rounding(
    options: _StaticOptions, x: Array, count: ArrayLike | None, dst: ArrayLike | None
) -> Array:
    op, _, _, target, straight_through, decimals = options
    dst_operands = [] if dst is None else [_validation.convert_weak_scalar(dst, x.dtype)]
    if count is None and dst_operands:  # it is not bound, since all of it is overwritten
        check_dst_aval(jax.typeof(dst_operands[0]), jax.typeof(x))
    return bind_with_pcast(
        PRIMITIVES[op],
        [x] if count is None else [x, count, *dst_operands],
        chain=None if target is None else tiling.find_target(target, op).chain,
        split=_compute_split_param(options, x),
        straight_through=straight_through,
        **({"decimals": decimals} if decimals else {}),
    )


def _compute_split_param(options: _StaticOptions, x: Array) -> LoopConfig | None:
    op, length, tmp_bytes, target, *_ = options
    if tmp_bytes is None:
        return None
    split_count = tiling.split_count(tmp_bytes, x.dtype.itemsize, op=op, target=target)
    if split_count is None:
        return None
    if jax.export.is_symbolic_dim(x.size):
        return LoopConfig(split_count, None)
    needs_loop = (x.size if length is None else length) > split_count
    return LoopConfig(split_count, length) if needs_loop else None
