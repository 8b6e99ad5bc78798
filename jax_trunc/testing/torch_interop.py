"""Moves arrays between NumPy and PyTorch, as bytes: they share no bfloat16 or 8-bit float type."""

import importlib

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .arrays import Array, clear_sign_extension


def is_from_torch(value: object) -> bool:
    return str(getattr(value, "__module__", "")).split(".")[0] == "torch"


def to_numpy_dtype(dtype: DTypeLike) -> np.dtype:
    """Also takes a PyTorch dtype."""
    return np.dtype(str(dtype).removeprefix("torch.") if is_from_torch(type(dtype)) else dtype)


def to_tensor(x: Array) -> ArrayLike:
    torch = importlib.import_module("torch")
    tensor: ArrayLike = torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))
    return tensor


def to_numpy(values: ArrayLike) -> Array:
    """Also takes a PyTorch tensor."""
    if not any(map(is_from_torch, type(values).__mro__)):
        return clear_sign_extension(np.asarray(values))
    torch = importlib.import_module("torch")
    tensor = torch.as_tensor(values).detach().cpu()
    as_bytes = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return np.asarray(as_bytes).view(to_numpy_dtype(tensor.dtype)).reshape(tuple(tensor.shape))
