"""Emulation of Ascend targets: their cast chains and their split loop."""
