"""The facts about each platform by which kernels are selected. All return the same bits."""

from typing import Literal, NamedTuple

import numpy as np

from .formats.dtypes import BFLOAT16, FLOAT16


class Backend(NamedTuple):
    """The defaults assume nothing that StableHLO does not specify."""

    # The formats that one instruction converts to and from float32.
    native_dtypes: tuple[np.dtype, ...] = (FLOAT16,)
    # How a float32 quotient is made exact: as it is, by a float64 product, or by a correction.
    division: Literal["exact", "float64", "corrected"] = "corrected"
    has_floor: bool = True  # and ceil
    has_round_away: bool = False
    has_float64: bool = False
    has_float16_subnormals: bool = False  # in a fast conversion to float32
    preserves_subnormals: bool = False  # at run time: XLA flushes them when it folds a constant
    conversion_saturates: bool = False  # from a float to an integer
    is_xla_cpu: bool = False  # whose loops need help to vectorise


PORTABLE = Backend()
# A Pallas kernel does not know its backend, and Mosaic GPU rounds only to nearest.
PALLAS = Backend(has_floor=False)
ROCM = Backend(has_float64=True)
_MEASURED = Backend(has_float64=True, has_float16_subnormals=True, conversion_saturates=True)
CPU = _MEASURED._replace(division="exact", is_xla_cpu=True)
CUDA = _MEASURED._replace(
    native_dtypes=(FLOAT16, BFLOAT16, np.dtype("float8_e4m3fn"), np.dtype("float8_e5m2")),
    division="float64",
    has_round_away=True,
    preserves_subnormals=True,
)
