"""What one call knows, beyond its operands and the facts about its platform."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from .backends import Backend
from .indexing import broadcast_like
from .xla_workarounds import Kernel, hoist_loop_invariants, peel_last_row, unfuse_subbyte_packing

Carry = TypeVar("Carry")


class CallContext(NamedTuple):
    backend: Backend
    is_sharded: bool = False  # or may be
    # Expands a step or zero point, or an array derived from one, to the shape of `x`.
    expand: Callable[[Array, Array], Array] = broadcast_like
    stores_step_terms: bool = True  # rather than recomputing them for each element
    has_encoded_steps: bool = False  # the bytes of `float8_e8m0fnu`, a dtype that TPUs lack
    may_flush: bool = True  # whether plain arithmetic could lose a subnormal that matters
    may_overflow: bool = True  # the product of a code and a step
    may_have_nan: bool = True

    def expand_terms(self, terms: tuple[Array, ...], x: Array) -> list[Array]:
        """Expands normal floats that are derived from the step."""
        if self.backend.is_xla_cpu and self.stores_step_terms:
            terms = hoist_loop_invariants(terms, x)
        return [self.expand(term, x) for term in terms]

    def map_elementwise(self, kernel: Kernel, *operands: Array) -> Array:
        """Runs a kernel whose operands broadcast to the first. Slices would cross shards."""
        if not self.backend.is_xla_cpu:
            return kernel(*operands)
        return (unfuse_subbyte_packing if self.is_sharded else peel_last_row)(kernel, *operands)


def run_loop(
    start: ArrayLike, stop: ArrayLike, body: Callable[[Array, Carry], Carry], initial: Carry
) -> Carry:
    """`lax.fori_loop`, which the `disable_jit` around each kernel would unroll."""
    with jax.disable_jit(False):
        result: Carry = lax.fori_loop(start, stop, body, initial)
    return result
