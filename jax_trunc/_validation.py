"""Checks the arguments that abstract evaluation cannot see, and converts them to operands."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .lowering.formats.dtypes import check_input_dtype, is_integer, is_integral
from .lowering.formats.host_arrays import downcast_checked
from .lowering.indexing import get_index_dtype

Count = int | np.integer | np.ndarray | Array

_ARRAY_TYPES = (Array, np.ndarray, np.generic, int, float, complex)


def as_array(name: str, value: ArrayLike) -> ArrayLike:
    """Returns an array or a scalar. A host value stays on the host, with all its bits."""
    if isinstance(value, _ARRAY_TYPES):
        return value
    if hasattr(value, "__jax_array__") or jax.export.is_symbolic_dim(value):
        return jnp.asarray(value)
    leaves = jax.tree.leaves(value)
    is_nested_list = isinstance(value, list | tuple) and not any(map(np.ndim, leaves))
    if hasattr(value, "__array__") or is_nested_list:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        return jnp.asarray(value) if is_traced else np.asarray(value)
    raise TypeError(
        f"{name} must be an array or a scalar, got {type(value).__name__}; for a pytree of arrays, "
        "use cast_tree or jax.tree.map"
    )


def as_float_array(function_name: str, x: ArrayLike) -> Array | np.ndarray:
    """Checks the dtype here, since XLA may abort on a host array of an unsupported one."""
    array = x if isinstance(x, Array) else as_array("x", x)
    array = array if isinstance(array, Array) else np.asarray(array)
    check_input_dtype(function_name, array.dtype)
    return array


def canonicalize_count(count: Count, size: int) -> Array | np.integer | None:
    """Returns None for all of `x`, a NumPy integer for a static count, or else a JAX scalar."""
    if jax.export.is_symbolic_dim(cast(int, count)):
        return jnp.asarray(count)
    dtype = getattr(count, "dtype", type(count))
    if dtype is not int and not (isinstance(dtype, np.dtype) and is_integer(dtype)):
        raise TypeError(f"count must be an integer, got {getattr(dtype, '__name__', dtype)}")
    if shape := getattr(count, "shape", ()):
        raise ValueError(f"count must be a scalar, got shape {shape}; use vmap for a count per row")
    if isinstance(count, Array):
        return count
    count, is_size_static = int(count), not jax.export.is_symbolic_dim(size)
    if count < 0 or (is_size_static and count > size):
        raise ValueError(f"count must be in [0, {size}], the size of x, got {count}")
    return None if is_size_static and count == size else get_index_dtype(count).type(count)


def canonicalize_dst(dst: ArrayLike, x: ArrayLike) -> ArrayLike:
    """Converts a host `dst` before JAX can wrap or downcast it, and moves a device one to `x`."""
    dst, dtype = as_array("dst", dst), x.dtype if isinstance(x, Array) else jnp.result_type(x)
    if isinstance(dst, Array):
        return _match_sharding(dst, x)
    # NumPy has no dtype for a larger Python integer.
    host = np.asarray(float(dst) if type(dst) is int and not -(2**63) <= dst < 2**64 else dst)
    is_python_scalar = type(dst) in (bool, int, float)
    if host.dtype == dtype or not (is_python_scalar or jnp.result_type(host) == dtype):
        return host  # abstract evaluation rejects a different dtype
    return downcast_checked("dst", host, dtype, "change dst, or widen x (see jax_enable_x64)")


def convert_weak_scalar(dst: ArrayLike, dtype: np.dtype) -> ArrayLike:
    """Converts a Python scalar that arrived as an argument of `jit`, if its kind fits `dtype`."""
    if not isinstance(dst, Array) or not jax.typeof(dst).weak_type or dst.ndim:
        return dst
    if jnp.issubdtype(dtype, jnp.floating):
        return dst if jnp.issubdtype(dst.dtype, jnp.complexfloating) else dst.astype(dtype)
    return dst.astype(dtype) if is_integer(dtype) and is_integral(dst.dtype) else dst


def _match_sharding(dst: Array, x: ArrayLike) -> ArrayLike:
    """`jit` rejects arrays that are committed to different devices."""
    if (
        not isinstance(x, Array)
        or isinstance(x, jax.core.Tracer)
        or isinstance(dst, jax.core.Tracer)
    ):
        return dst
    must_move = x.committed and dst.sharding != x.sharding and dst.shape == x.shape
    return jax.device_put(dst, x.sharding) if must_move else dst
