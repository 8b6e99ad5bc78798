"""Reads raw and .npy tensors, a slice at a time."""

import dataclasses
import functools
import io
import math
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np

from ..console import quote_path
from ..testing.arrays import Array, clear_sign_extension, is_cast_result, is_supported_float
from ..tiling.dtype_names import parse_bit_width

# Column-major data is reordered in memory.
_COLUMN_MAJOR_LIMIT = 128 * 2**20
_HEADER_LIMIT = 2**16
_NOT_RAW = (".npz", ".pt", ".pth", ".pkl", ".safetensors", ".csv", ".txt", ".json", ".gz", ".zip")


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor in a file, sliced in row-major order. `file_dtype` has the file's byte order."""

    path: Path
    file_dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0
    is_column_major: bool = False
    is_packed: bool = False  # two 4-bit elements per byte, the earlier in the low nibble

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.file_dtype.name)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, part: slice) -> Array:
        return self._reordered[part] if self.is_column_major else self._read(part)

    @functools.cached_property
    def _reordered(self) -> Array:
        return self._read(slice(None)).reshape(self.shape, order="F").ravel()

    def _read(self, part: slice) -> Array:
        start, stop, _ = part.indices(len(self))
        if self.is_packed:
            packed = np.fromfile(
                self.path, np.uint8, (stop + 1) // 2 - start // 2, offset=self.offset + start // 2
            )
            nibbles = np.stack([packed & 0xF, packed >> 4], axis=1).ravel()
            values = nibbles[start % 2 :][: stop - start].view(self.file_dtype)
        else:
            offset = self.offset + start * self.file_dtype.itemsize
            values = np.fromfile(self.path, self.file_dtype, stop - start, offset=offset)
        if len(values) < stop - start:
            raise ValueError(f"{quote_path(self.path)} was truncated while it was being read")
        return clear_sign_extension(values.astype(self.dtype, copy=False))


def is_4_bit(dtype: np.dtype | None) -> bool:
    return dtype is not None and parse_bit_width(dtype.name) == 4


def check_packed_option(packed: bool, *dtypes: np.dtype | None) -> None:
    if packed and not any(map(is_4_bit, dtypes)):
        raise ValueError("--packed needs a 4-bit --dtype or --to; omit it")


def as_packed(tensor: Tensor, size: int | None = None) -> Tensor:
    """Reads each byte as two elements. An odd `size` leaves the last nibble unused."""
    length = size if size is not None and (size + 1) // 2 == len(tensor) else 2 * len(tensor)
    if tensor.is_column_major:
        raise ValueError(f"{quote_path(tensor.path)} is packed and in Fortran order; save it flat")
    return dataclasses.replace(tensor, shape=(length,), is_packed=True)


def resolve_count(count: int | None, size: int) -> int:
    if count is not None and count > size:
        raise ValueError(f"--count is {count}, but there are only {size} elements")
    return size if count is None else count


def open_input(
    path: Path, dtype: np.dtype | None, shape: tuple[int, ...] | None, *, packed: bool
) -> Tensor:
    """A kernel's input. `dtype` and `shape` describe a raw file, and must agree with a .npy."""
    tensor = open_tensor(path, dtype, "--dtype")
    if not is_supported_float(tensor.dtype):
        raise ValueError(
            f"{quote_path(path)} contains {tensor.dtype}, which is not a supported float"
        )
    size = None if shape is None else math.prod(shape)
    if is_4_bit(tensor.dtype) and (packed or size not in (None, len(tensor))):
        tensor = as_packed(tensor, size)
    if shape is None:
        return tensor
    if math.prod(shape) != len(tensor):
        raise ValueError(
            f"{quote_path(path)} has {len(tensor)} {tensor.dtype} elements, "
            f"but --shape is {math.prod(shape)}"
        )
    if are_shapes_incompatible(shape, tensor.shape):
        raise ValueError(f"{quote_path(path)} has shape {tensor.shape}, but --shape is {shape}")
    return tensor if len(tensor.shape) > 1 else dataclasses.replace(tensor, shape=shape)


def are_shapes_incompatible(*shapes: tuple[int, ...]) -> bool:
    """A flat shape is compatible with any other, and axes of length one do not count."""
    squeezed = {tuple(length for length in shape if length != 1) for shape in shapes}
    return sum(len(shape) > 1 for shape in squeezed) > 1


def open_tensor(path: Path, dtype: np.dtype | None, option: str) -> Tensor:
    """Checks a raw or .npy file against the `dtype` from `option`. Reads no data."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{quote_path(path)} {problem}")
    with path.open("rb") as file:
        header = file.read(_HEADER_LIMIT)
    if not header:
        raise ValueError(f"{quote_path(path)} is empty")
    if header.startswith(np.lib.format.MAGIC_PREFIX) or path.suffix.lower() == ".npy":
        return _open_npy(path, io.BytesIO(header), dtype, option)
    if path.suffix.lower() in _NOT_RAW:
        raise ValueError(
            f"{quote_path(path)} is not raw or .npy data; save it with tofile or np.save"
        )
    if dtype is None:
        raise ValueError(
            f"{quote_path(path)} is raw, so it does not record its dtype; pass {option}"
        )
    size, trailing_bytes = divmod(path.stat().st_size, dtype.itemsize)
    if trailing_bytes:
        raise ValueError(
            f"{quote_path(path)} is truncated, or {option} is incorrect: {path.stat().st_size} "
            f"bytes are not a multiple of the size of {dtype}"
        )
    return Tensor(path, dtype, (size,))


def _open_npy(path: Path, header: io.BytesIO, dtype: np.dtype | None, option: str) -> Tensor:
    shape, is_column_major, file_dtype = _read_header(path, header)
    if file_dtype.kind == "V" and not file_dtype.names:
        # NumPy saves bfloat16 and the 8-bit floats as nameless bytes.
        if dtype is None and file_dtype.itemsize != 2:
            raise ValueError(f"{quote_path(path)} does not record its float dtype; pass {option}")
        named_dtype = np.dtype(ml_dtypes.bfloat16) if file_dtype.itemsize == 2 else dtype
        file_dtype = (
            named_dtype
            if named_dtype is not None and named_dtype.itemsize == file_dtype.itemsize
            else file_dtype
        )
    if dtype is not None and parse_bit_width(dtype.name) < 8 and file_dtype in (np.int8, np.uint8):
        file_dtype = dtype  # bytes that hold narrower elements
    if dtype is not None and file_dtype.name != dtype.name:
        raise ValueError(f"{quote_path(path)} contains {file_dtype.name}, but {option} is {dtype}")
    if not is_cast_result(file_dtype):
        raise ValueError(
            f"{quote_path(path)} contains {file_dtype.name}, which is not a supported float"
        )
    expected_bytes = math.prod(shape) * file_dtype.itemsize
    actual_bytes = path.stat().st_size - header.tell()
    if expected_bytes > actual_bytes:
        raise ValueError(
            f"{quote_path(path)} is truncated: its header specifies more than {actual_bytes} bytes"
        )
    if expected_bytes < actual_bytes:
        raise ValueError(
            f"{quote_path(path)} has {actual_bytes - expected_bytes} bytes after its array; "
            "save one array per file"
        )
    if not expected_bytes:
        raise ValueError(f"{quote_path(path)} is empty")
    is_column_major &= sum(length > 1 for length in shape) > 1
    if is_column_major and expected_bytes > _COLUMN_MAJOR_LIMIT:
        raise ValueError(
            f"{quote_path(path)} is in Fortran order and over 128 MiB; "
            "save np.ascontiguousarray of it"
        )
    return Tensor(path, file_dtype, shape, header.tell(), is_column_major)


def _read_header(path: Path, header: io.BytesIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):
            is_first_version = npy.read_magic(header) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_column_major, file_dtype = read(header)
        if file_dtype.hasobject or min(shape, default=0) < 0:
            raise ValueError(f"it contains {file_dtype} of shape {shape}")
    except Exception as error:  # the header is parsed as Python, which fails in many ways
        raise ValueError(
            f"{quote_path(path)} is truncated or not a .npy of numbers: {str(error)[:100]}"
        ) from None
    return shape, is_column_major, file_dtype
