"""CUDA preserves subnormals, and has more rounding and conversion instructions."""

import numpy as np
from jax import lax

from ...tiling.operations import RoundingMode
from ..formats.dtypes import BFLOAT16, FLOAT16
from ..quantization.division import divide_in_float64, multiply_by_reciprocal
from ..quantization.multiplication import multiply_natively
from ..rounding.rules import RoundingRule
from .portable import PORTABLE

_FLOAT_KERNELS = {RoundingMode.ROUND_AWAY: lax.round}

CUDA = PORTABLE._replace(
    rules={
        mode: RoundingRule(_FLOAT_KERNELS.get(mode, rule.float_kernel), rule.threshold)
        for mode, rule in PORTABLE.rules.items()
    },
    native_conversion_dtypes=(FLOAT16, BFLOAT16, *map(np.dtype, ("float8_e4m3fn", "float8_e5m2"))),
    divide=divide_in_float64,
    divide_by_power_of_two=multiply_by_reciprocal,
    multiply=multiply_natively,
    preserves_subnormals=True,
    conversion_saturates=True,
    decodes_via_float16=True,
)
