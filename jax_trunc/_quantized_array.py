"""`QuantizedArray`: the arrays of a block-scaled tensor, as a pytree."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ._checkpoint_arrays import (
    convert_data,
    convert_scales,
    convert_tensor_scale,
    convert_zero_points,
    is_unpacked,
)
from ._leading_index import index_leading_axes
from ._primitives.blocks import call_with_auto_axes, get_unpacked_shape, resize_aval
from .lowering.blocks.formats import (
    FLOAT_SCALE_DTYPES,
    BlockFormat,
    BlockSpec,
    Shape,
    make_block_spec,
)
from .lowering.blocks.packing import get_packed_length, unpack_to_dtype
from .lowering.formats.dtypes import E8M0, FLOAT32
from .lowering.specs import canonicalize_result_dtype

__all__ = ["QuantizedArray"]

_ARRAY_FIELDS = ("data", "scales", "zero_points", "tensor_scale")


class _Metadata(NamedTuple):
    """The static fields. None depends on the leading axes, which `vmap` and `scan` change."""

    format: str
    block_shape: Shape
    dtype: np.dtype
    padding: int  # unused nibbles at the end of each row
    # The length of the partial block of each axis in `block_shape`, or 0 if none is recorded.
    partial_lengths: Shape = ()

    def __eq__(self, other: object) -> bool:
        """A length that is not recorded, as by 0.3.0 or for a symbolic shape, matches any."""
        if not isinstance(other, _Metadata) or self[:-1] != other[:-1]:
            return False
        pairs = zip(self.partial_lengths, other.partial_lengths, strict=False)
        return all(left == right for left, right in pairs if left and right)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:-1])


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class QuantizedArray:
    """A tensor in a block-scaled format: a frozen pytree, usually from `quantize_blocks`.

    Construct one to load a checkpoint. The attributes are the arguments, and `codes`. Any NumPy
    index of the axes before those of `block_shape` returns a `QuantizedArray`, and reads only what
    it selects.

    Args:
        data: 8-bit codes in their own dtype, 6-bit codes in the low bits of uint8, or 4-bit codes
            two per uint8 along the last axis, the earlier in the low nibble. Also accepted: float
            codes as uint8 or int8 bytes, and unpacked codes in their own dtype.
        scales: One per block, with the rank of `data`. Those of MX and NVFP4 may be uint8 bytes.
            The others are float32, bfloat16, float16 or `float8_e8m0fnu`.
        format, block_shape: As in `quantize_blocks`.
        zero_points: For the unsigned formats: a scalar, or uint8 with the shape of `scales`.
        tensor_scale: For NVFP4: a float32 scalar, or one for each index of the leading axes.
        shape: The shape of the tensor. It is needed only for packed 4-bit codes of odd length.
        dtype: The default dtype for `dequantize_blocks`.

    See also:
        `quantize_blocks` and `dequantize_blocks`.

    Examples:
        >>> weights = QuantizedArray(jnp.uint8([0xF1, 0x43]), jnp.uint8([128]), "mxfp4")
        >>> weights.codes.tolist(), dequantize_blocks(weights).tolist()
        ([0.5, -6.0, 1.5, 2.0], [1.0, -12.0, 3.0, 4.0])
    """

    data: Array
    scales: Array
    zero_points: Array | None
    tensor_scale: Array | None
    _metadata: _Metadata

    def __init__(
        self,
        data: ArrayLike,
        scales: ArrayLike,
        format: str,
        *,
        block_shape: int | Iterable[int] | None = None,
        zero_points: ArrayLike | None = None,
        tensor_scale: ArrayLike | None = None,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        spec = make_block_spec(format, block_shape)
        if shape is None and is_unpacked(spec.format, data):
            shape = np.shape(data)
        data, scales = convert_data(spec.format, data), convert_scales(spec.format, scales)
        arrays = (
            data,
            scales,
            None if zero_points is None else convert_zero_points(zero_points, scales),
            None if tensor_scale is None else convert_tensor_scale(tensor_scale),
        )
        padding = 0 if shape is None else _compute_padding(spec, data.shape, tuple(shape))
        metadata = _Metadata(format, spec.block_shape, canonicalize_result_dtype(dtype), padding)
        vars(self).update(zip(_ARRAY_FIELDS, arrays, strict=True), _metadata=metadata)
        check_arrays(self)
        vars(self)["_metadata"] = metadata._replace(partial_lengths=_measure_partial_blocks(self))

    @property
    def format(self) -> str:
        return self._metadata.format

    @property
    def block_shape(self) -> Shape:
        return self._metadata.block_shape

    @property
    def dtype(self) -> np.dtype:
        return self._metadata.dtype

    @property
    def shape(self) -> Shape:
        return get_unpacked_shape(get_spec(self), self.data.shape, self._metadata.padding)

    @property
    def codes(self) -> Array:
        """Unpacked, in their own dtype and the shape of the tensor. float6 needs jax 0.12.2."""
        check_partial_blocks(self)
        fmt = get_spec(self).format
        return self.data if fmt.bit_width == 8 else _unpack(self.data, fmt, self._metadata.padding)

    def __getitem__(self, index: object) -> "QuantizedArray":
        arrays = self.data, self.scales, self.zero_points, self.tensor_scale
        return self.tree_unflatten(
            self._metadata, index_leading_axes(arrays, index, self.shape, len(self.block_shape))
        )

    def __iter__(self) -> Iterator["QuantizedArray"]:
        """Without it, Python would treat the `IndexError` of a block axis as an empty sequence."""
        if len(self.shape) == len(self.block_shape):
            raise TypeError("the blocks span every axis, so iterate over dequantize_blocks instead")
        return (self[index] for index in range(self.shape[0]))

    def __repr__(self) -> str:
        names = ("format", "block_shape", "dtype", *_ARRAY_FIELDS)
        fields = (
            f"{name}={value!r}" for name in names if (value := getattr(self, name)) is not None
        )
        return f"QuantizedArray({', '.join(fields)})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], _Metadata]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _ARRAY_FIELDS]
        return list(children), self._metadata

    @classmethod
    def tree_unflatten(cls, metadata: _Metadata, arrays: Iterable[object]) -> "QuantizedArray":
        """Skips the checks, since JAX also builds trees whose leaves are not arrays."""
        quantized = object.__new__(cls)
        vars(quantized).update(zip(_ARRAY_FIELDS, arrays, strict=True), _metadata=metadata)
        return quantized


def get_spec(quantized: QuantizedArray) -> BlockSpec:
    return make_block_spec(quantized.format, quantized.block_shape)


def check_arrays(quantized: QuantizedArray) -> None:
    """Raises unless the arrays fit the format and each other."""
    spec, format, shape = get_spec(quantized), quantized.format, quantized.shape
    fmt, scale_shape = spec.format, spec.get_scale_shape(shape)
    accepted_dtypes = {
        "data": [fmt.data_dtype],
        "scales": [*FLOAT_SCALE_DTYPES, E8M0] if fmt.scale_dtype == FLOAT32 else [fmt.scale_dtype],
        "zero_points": [np.dtype("uint8")] * fmt.has_zero_points,
        "tensor_scale": [FLOAT32] * fmt.has_tensor_scale,
    }
    for name, dtypes in accepted_dtypes.items():
        array = getattr(quantized, name)
        if array is None:
            if dtypes:
                hint = ", which is 1 for a single level" * (name == "tensor_scale")
                raise ValueError(f"format {format!r} needs {name}{hint}")
        elif not dtypes:
            raise ValueError(f"format {format!r} has no {name}; omit it")
        elif array.dtype not in dtypes:
            raise TypeError(f"{name} of format {format!r} must be {dtypes[0]}, got {array.dtype}")
        elif name in ("scales", "zero_points") and array.shape != scale_shape:
            axes = enumerate(itertools.zip_longest(array.shape, scale_shape))
            axis = next(axis for axis, (actual, expected) in axes if actual != expected)
            raise ValueError(
                f"{name} must have shape {scale_shape} for a tensor of shape {shape} and "
                f"block_shape {spec.block_shape}, got {array.shape}, which differs in axis {axis}"
            )
    if quantized.tensor_scale is not None:
        spec.check_tensor_scale(quantized.tensor_scale.shape, shape)


def check_partial_blocks(quantized: QuantizedArray) -> None:
    """Raises if an axis was split or joined inside a block, so its scales describe other blocks."""
    recorded = quantized._metadata.partial_lengths
    if not any(recorded):
        return
    pairs = zip(recorded[::-1], _measure_partial_blocks(quantized)[::-1], strict=False)
    for offset, (expected, actual) in enumerate(pairs):
        if expected and actual and expected != actual:
            raise ValueError(
                f"axis {len(quantized.shape) - 1 - offset} of shape {quantized.shape} was split or "
                f"joined inside a block of block_shape {quantized.block_shape}: its last block has "
                f"{actual} elements, not {expected}; give each shard whole blocks"
            )


def _measure_partial_blocks(quantized: QuantizedArray) -> Shape:
    """A block that spans a whole axis counts as partial only if its last byte is."""
    pairs = zip(quantized.shape[::-1], quantized.block_shape[::-1], strict=False)
    lengths = [
        dim * quantized._metadata.padding * (offset == 0) if length == -1 else dim % length
        for offset, (dim, length) in enumerate(pairs)
    ]
    return tuple(0 if jax.export.is_symbolic_dim(length) else length for length in lengths[::-1])


def _compute_padding(spec: BlockSpec, data_shape: Shape, shape: Shape) -> int:
    if not shape or data_shape != (
        *shape[:-1],
        get_packed_length(shape[-1], spec.format.bit_width),
    ):
        raise ValueError(f"shape {shape} does not fit data of shape {data_shape}")
    return get_unpacked_shape(spec, data_shape, 0)[-1] - shape[-1]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _unpack(data: Array, fmt: BlockFormat, padding: int) -> Array:
    shape = get_unpacked_shape(BlockSpec(fmt, ()), data.shape, padding)
    unpack = functools.partial(unpack_to_dtype, dtype=fmt.code_dtype, length=shape[-1])
    return call_with_auto_axes(unpack, resize_aval(jax.typeof(data), shape, fmt.code_dtype), data)


def _serialize_metadata(metadata: _Metadata) -> bytes:
    return json.dumps(metadata._replace(dtype=metadata.dtype.name)).encode()  # type: ignore[arg-type]


def _deserialize_metadata(serialized: bytes) -> _Metadata:
    format, block_shape, dtype, padding, *optional = json.loads(serialized)  # 0.3.0 wrote four
    return _Metadata(format, tuple(block_shape), np.dtype(dtype), padding, *map(tuple, optional))


jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jax_trunc.QuantizedArray",
    serialize_auxdata=_serialize_metadata,
    deserialize_auxdata=_deserialize_metadata,
)
