"""Rounding into another format: casts, scaling by a step, and integer codes."""
