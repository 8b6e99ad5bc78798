"""CUDA has more rounding and conversion instructions.

It preserves subnormals, but XLA flushes them when it folds a constant array. So only the block
formats, which have no instructions to spare, rely on the hardware for them.
"""

import numpy as np
from jax import lax

from ...tiling.operations import RoundingMode
from ..formats.dtypes import BFLOAT16, FLOAT16
from ..quantization.division import divide_in_float64
from ..rounding.rules import identity
from .portable import PORTABLE

_RULES = {mode: rule._replace(preprocess_float16=identity) for mode, rule in PORTABLE.rules.items()}
_ROUND_AWAY = _RULES[RoundingMode.ROUND_AWAY]._replace(float_kernel=lax.round, preprocess=identity)

CUDA = PORTABLE._replace(
    rules=_RULES | {RoundingMode.ROUND_AWAY: _ROUND_AWAY},
    native_conversion_dtypes=(FLOAT16, BFLOAT16, *map(np.dtype, ("float8_e4m3fn", "float8_e5m2"))),
    divide=divide_in_float64,
    preserves_subnormals=True,
    has_float64=True,
    conversion_saturates=True,
    decodes_via_float16=True,
)
