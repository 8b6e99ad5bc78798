"""XLA:CPU flushes subnormals, divides exactly, and needs help to vectorise."""

from ..indexing import make_prefix_mask_rowwise
from ..quantization.division import divide_prescaled
from ..xla_workarounds import (
    MAX_FUSED_REDUCTION_LENGTH,
    hoist_loop_invariants,
    peel_last_row,
    unfuse_subbyte_packing,
)
from .portable import PORTABLE

CPU = PORTABLE._replace(
    divide=divide_prescaled,
    hoist=hoist_loop_invariants,
    make_prefix_mask=make_prefix_mask_rowwise,
    map_unsharded=peel_last_row,
    map_sharded=unfuse_subbyte_packing,
    max_fused_reduction_length=MAX_FUSED_REDUCTION_LENGTH,
    has_float64=True,
    conversion_saturates=True,
    decodes_via_float16=True,
    has_fast_path=True,
)
