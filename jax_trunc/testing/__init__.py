"""The oracle, and bit-exact comparison of any implementation with it. Nothing here needs JAX."""

from .arrays import bit_patterns
from .comparison import Difference, Report, compare
from .implementations import assert_exact, check
from .oracle import reference

__all__ = ["Difference", "Report", "assert_exact", "bit_patterns", "check", "compare", "reference"]
