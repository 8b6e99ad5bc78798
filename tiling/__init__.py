"""Ascend's host-side arithmetic: targets, scratch bounds, split counts and tile plans.

Everything here is a Python integer, so nothing wraps and nothing needs JAX.
"""

from .cores import BigSmall, CoreGroup, core_split
from .operations import OPS, Chain, Op
from .planner import Buffer, Plan, plan
from .scratch import (
    Factor,
    Split,
    TmpSize,
    current_shape_size,
    max_min_tmp_size,
    split,
    split_count,
    tmp_buffer_factor_size,
)
from .targets import TARGETS, Target, TargetLike, find_target

__all__ = [
    "OPS",
    "TARGETS",
    "BigSmall",
    "Buffer",
    "Chain",
    "CoreGroup",
    "Factor",
    "Op",
    "Plan",
    "Split",
    "Target",
    "TargetLike",
    "TmpSize",
    "core_split",
    "current_shape_size",
    "find_target",
    "max_min_tmp_size",
    "plan",
    "split",
    "split_count",
    "tmp_buffer_factor_size",
]
