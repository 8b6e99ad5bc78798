"""Rounding within one dtype: a rule for each `RoundingMode`, and the kernels that apply it."""
