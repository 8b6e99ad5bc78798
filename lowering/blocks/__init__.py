"""Block-scaled formats: their definitions, scales and kernels."""
